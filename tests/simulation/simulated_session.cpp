#include "tests/simulation/simulated_session.hpp"

namespace ckptd::test {

struct SimulatedSession::Connection : Peer {
  explicit Connection(SimulatedSession& of) : session(&of) {}
  void watch(const ProcessId& /*process*/, Fd /*pidfd*/) override {}
  [[nodiscard]] bool is_gone() const override { return session == nullptr; }
  void send(protocol::Message message) override {
    if (session != nullptr) session->receive(std::move(message));
  }
  SimulatedSession* session;
};

SimulatedSession::SimulatedSession(protocol::Open request, Surroundings surroundings)
    : Session(std::move(request), {}), around_(std::move(surroundings)) {
  around_.registered.push_back(this);
  try {
    wait_connected();
  } catch (...) {
    hang_up();
    std::erase(around_.registered, this);
    throw;
  }
}

SimulatedSession::~SimulatedSession() {
  hang_up();
  std::erase(around_.registered, this);
}

void SimulatedSession::close_connection() {
  if (!connection_) return;
  connection_->session = nullptr;
  if (!process_->dead) around_.daemon->node->on_gone(*connection_);
  connection_.reset();
  stage_ = Stage::disconnected;
}

void SimulatedSession::hang_up() {
  close_connection();
  stage_ = Stage::dead;
}

void SimulatedSession::advance() {
  const bool was_refused = stage_ == Stage::disconnected;
  if (connection_ && (process_->dead || was_refused)) close_connection();
  if (stage_ != Stage::disconnected || has_ended() || around_.daemon->process->dead ||
      around_.now_s < connect_at_s_)
    return;
  stage_ = Stage::opening;
  process_ = around_.daemon->process;
  connection_ = std::make_shared<Connection>(*this);
  auto [request, fds] = opening();
  request.seen = seen_;
  fds.insert(fds.begin(), open_directory("/"));  // the volume stands in for it
  send({++requests_, std::move(request), std::move(fds)});
}

void SimulatedSession::send(protocol::Message message) {
  around_.daemon->node->handle(connection_, std::move(message));
}

void SimulatedSession::receive(protocol::Message message) {
  if (process_->dead) return;
  if (stage_ != Stage::opening || message.request == 0) {
    if (const auto* committed = std::get_if<protocol::Committed>(&message.body))
      around_.on_committed(*committed);
    on_message(message);
    if (const auto answer = answers_.find(message.request); answer != answers_.end())
      answer->second = std::move(message);
    return;
  }
  if (std::holds_alternative<protocol::Opened>(message.body)) {
    on_opened(message);
    stage_ = Stage::open;
    return;
  }
  stage_ = Stage::disconnected;
  connect_at_s_ = around_.now_s + 1;
  if (const auto* retry = std::get_if<protocol::Retry>(&message.body)) {
    seen_ = retry->seen;
  } else if (attempt().number == 0) {
    end(std::get<protocol::Failure>(message.body));
  } else {
    on_reconnect_failed(std::get<protocol::Failure>(message.body));
  }
}

void SimulatedSession::notify(protocol::Body body) {
  if (is_connected()) send({++requests_, std::move(body)});
}

void SimulatedSession::wait_connected() {
  RankThread::wait_until([this] { return is_connected() || has_ended(); });
  check();
}

void SimulatedSession::pause(Deadline& /*deadline*/, std::string_view /*what*/) {
  RankThread::wait_until([this, since_s = around_.now_s] { return around_.now_s > since_s; });
  check();
}

protocol::Message SimulatedSession::exchange(const protocol::Body& body, Deadline& /*deadline*/,
                                             std::string_view /*what*/) {
  while (true) {
    wait_connected();
    const auto answer = answers_.try_emplace(++requests_).first;
    send({answer->first, body});
    RankThread::wait_until(
        [this, answer, asked = process_] { return answer->second || asked->dead || has_ended(); });
    if (auto message = std::move(answers_.extract(answer).mapped())) return std::move(*message);
  }
}

}  // namespace ckptd::test
