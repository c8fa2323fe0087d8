#include "daemon/server/server.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <list>
#include <utility>  // Boost 1.74 uses std::exchange without including it

#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <filesystem>

#include "common/ipc/channel.hpp"
#include "common/ipc/socket.hpp"
#include "common/os/memory.hpp"
#include "common/os/system.hpp"
#include "daemon/core/base/log.hpp"
#include "daemon/core/node/node.hpp"
#include "daemon/server/acceptor.hpp"
#include "daemon/server/commands.hpp"
#include "daemon/server/endpoint.hpp"
#include "daemon/server/metrics.hpp"
#include "daemon/server/ring_store.hpp"
#include "store/format/hash.hpp"

namespace ckptd {
namespace {

namespace asio = boost::asio;
using Descriptor = asio::posix::stream_descriptor;
using AsioError = boost::system::error_code;

constexpr auto kTick = std::chrono::milliseconds(100);
constexpr std::size_t kMostConnections = 1024;
constexpr int kMessagesPerTurn = 32;
// Trainers cannot open runs while the daemon stops, so on_commit commands get only this long.
constexpr double kCommandGrace_s = 20;

bool polls_as(int fd, short events) {
  pollfd entry{fd, events, 0};
  return ::poll(&entry, 1, 0) > 0;
}

class Connection final : public Peer, public std::enable_shared_from_this<Connection> {
 public:
  Connection(asio::io_context& io, Node& node, const std::function<void()>& after_event, Fd socket)
      : node_(node),
        after_event_(after_event),
        channel_(socket.get()),
        socket_(io, socket.release()),
        pidfd_(io) {}

  void read() {
    socket_.async_wait(Descriptor::wait_read, [self = shared_from_this()](const AsioError& error) {
      if (error || !self->socket_.is_open()) return;
      self->take_messages();
      self->after_event_();
    });
  }

  void send(protocol::Message message) override {
    if (!socket_.is_open()) return;
    try {
      channel_.enqueue(std::move(message));
    } catch (const std::exception& error) {
      return drop(error.what());
    }
    if (!writing_) write();
  }

  void watch(const ProcessId& process, Fd pidfd) override {
    process_ = process;
    if (!pidfd || pidfd_.is_open()) return;
    AsioError unusable;
    pidfd_.assign(pidfd.get(), unusable);
    if (unusable) return;
    pidfd.release();
    pidfd_.async_wait(Descriptor::wait_read, [self = shared_from_this()](const AsioError& error) {
      if (error) return;
      self->end();
      self->after_event_();
    });
  }

  // Asks the kernel, since the event may still be in the queue.
  [[nodiscard]] bool is_gone() const override {
    if (ended_ || (socket_.is_open() && polls_as(socket_.native_handle(), POLLRDHUP))) return true;
    return process_died();
  }

  // Returns whether the server can forget it.
  bool check() {
    const bool has_no_event = !pidfd_.is_open() && process_;
    if (!ended_ && ((has_no_event && process_died()) || (!socket_.is_open() && !node_.owns_run(*this))))
      end();
    return ended_;
  }

 private:
  [[nodiscard]] bool process_died() const {
    if (pidfd_.is_open()) return polls_as(pidfd_.native_handle(), POLLIN);
    return process_ && process_->alive() == false;
  }

  void take_messages() {
    try {
      for (int taken = 0; taken < kMessagesPerTurn && socket_.is_open(); ++taken) {
        auto message = channel_.receive();
        if (!message) break;
        node_.handle(shared_from_this(), std::move(*message));
      }
      if (socket_.is_open()) read();
    } catch (const Disconnected&) {
      end();
    } catch (const Error& error) {
      send({0, protocol::Failure{error.code(), cat("the daemon refused the connection: ", error.what())}});
      drop(error.what());
    } catch (const std::bad_alloc&) {
      drop("the daemon ran out of memory");  // a trainer connects again
    }
  }

  void write() {
    try {
      writing_ = !channel_.flush();
    } catch (const Disconnected&) {
      return;  // the read side finds the same, after any requests that came before
    }
    if (!writing_) return;
    socket_.async_wait(Descriptor::wait_write, [self = shared_from_this()](const AsioError& error) {
      if (!error && self->socket_.is_open()) self->write();
    });
  }

  // A trainer that is dropped may still be using its ring, so it keeps the run until it dies or connects
  // again.
  void drop(std::string_view why) {
    log::warning("dropped a connection: ", why);
    AsioError ignored;
    socket_.close(ignored);
  }

  void end() {
    ended_ = true;
    AsioError ignored;
    socket_.close(ignored);
    pidfd_.close(ignored);
    node_.on_gone(*this);
  }

  Node& node_;
  const std::function<void()>& after_event_;
  Channel channel_;
  mutable Descriptor socket_;
  mutable Descriptor pidfd_;
  std::optional<ProcessId> process_;
  bool writing_ = false;
  bool ended_ = false;
};

class Server {
 public:
  Server(systemd::Inheritance inheritance, const Config& config, const ServerOptions& options)
      : options_(options),
        listener_(io_, inheritance.listener.release()),
        heartbeat_(inheritance.watchdog_s),
        store_(inheritance.store_capacity),
        commands_(background_),
        node_(services(), config, read_memory_info().total_bytes) {
    configure(config.daemon);
    for (KeptRing& ring : store_.recover(std::exchange(inheritance.stored, {}))) recover(std::move(ring));
  }

  int run() {
    accept();
    tick();
    wait_for_signal();
    systemd::notify("READY=1");
    log::info("ckptd ", CKPTD_VERSION, " listens at ", in_quotes(options_.socket_path));
    while (!io_.stopped()) {
      try {
        io_.run();
      } catch (const std::exception& error) {
        // Exiting would lose every ring whose trainer is dead.
        log::error("carrying on after: ", error.what());
      }
    }
    if (!options_.activated) ::unlink(options_.socket_path.c_str());
    for (const auto& connection : connections_) connection->send({0, protocol::Goodbye{}});
    // Otherwise the next daemon would take up what this one was told to give up.
    if (node_.is_forced() && node_.has_unwritten()) store_.clear();
    log::info(node_.has_unwritten() ? "stopped, and gave up snapshots that could not be written" : "stopped");
    return node_.has_unwritten() ? 1 : 0;
  }

 private:
  Services services() {
    Services services{background_, monotonic_seconds, wall_seconds};
    services.open_disk = [](Fd directory, std::string root, const DiskOptions& disk) {
      return open_disk(std::move(directory), std::move(root), disk);
    };
    services.available_memory_bytes = [] { return read_memory_info().available_bytes; };
    if (store_.is_enabled()) services.keep_ring = [this](const KeptRing& ring) { store_.keep(ring); };
    const std::string boot = ProcessId::self().boot;
    const std::filesystem::path socket = std::filesystem::absolute(options_.socket_path);
    struct stat folder {};
    ::stat(socket.parent_path().c_str(), &folder);
    services.node_id =
        HashBits()(hash_of(cat(boot, folder.st_dev, ':', folder.st_ino, socket.filename().native())));
    services.host_id = HashBits()(hash_of(boot));
    services.on_commit = [this](const CommitEvent& commit) { commands_.push(commit); };
    services.about = [this, job = options_.activated ? "" : enclosing_job()] {
      return Dict{{"pid", ::getpid()},
                  {"version", CKPTD_VERSION},
                  {"socket", options_.socket_path},
                  {"dies_with", job},
                  {"descriptor_store", store_.is_enabled()},
                  {"config_error", config_error_},
                  {"commands", commands_.pending()},
                  {"command_failures", commands_.failures()}};
    };
    return services;
  }

  void recover(KeptRing ring) {
    const KeptRing::Note note = ring.note;
    try {
      node_.recover(std::move(ring));
    } catch (const Error& error) {
      log::warning("gave up a ring of ", in_quotes(note.request.path), ": ", error.what());
      store_.drop(note.key);
    }
  }

  void configure(const Config::Daemon& daemon) {
    idle_exit_s_ = daemon.idle_exit_s;
    log::set_level(daemon.log_level);
    try {
      endpoint_.listen(daemon.metrics_port);
    } catch (const Error& error) {
      log::warning(error.what(), ". Give each daemon on this node its own daemon.metrics_port");
    }
  }

  // The files may lie on a disk that hangs. A signal that comes meanwhile has them read once more.
  void reload() {
    if (reloads_++ > 0) return;
    const auto config = std::make_shared<Config>();
    const auto read = [config, file = options_.config_file] {
      *config = load_config(daemon_config_files(file));
    };
    run_in_background(read, [this, config](const std::exception_ptr& error) {
      if (error) {
        config_error_ = protocol::failure_from(error).message;
        log::error("the reload failed, so the old config holds: ", config_error_.as_string());
      } else {
        config_error_ = {};
        configure(config->daemon);
        node_.reconfigure(*config, read_memory_info().total_bytes);
        log::info("reloaded the config");
      }
      if (std::exchange(reloads_, 0) > 1) reload();
    });
  }

  void report() {
    endpoint_.serve([this] { return prometheus_text(node_.status(), wall_seconds()); });
    if (!heartbeat_.is_due()) return;
    const Value status = node_.status();
    heartbeat_.beat(status_line(status), node_.is_stopping(), status.at("progress").as_int());
  }

  // A thread for each piece of work, since any of them may hang on a disk. The core bounds their number.
  void run_in_background(Work work, Completion completion) {
    const auto thread = threads_.emplace(threads_.end());
    const auto finish = [this, thread, completion = std::make_shared<Completion>(std::move(completion))](
                            const std::exception_ptr& error) {
      asio::post(io_, [this, thread, completion, error] {
        if (thread->joinable()) thread->join();
        threads_.erase(thread);
        std::exchange(*completion, {})(error);
        after_event_();
      });
    };
    try {
      *thread = start_thread([work = std::move(work), finish]() mutable {
        std::exception_ptr error;
        try {
          std::exchange(work, {})();  // what it holds is freed here, off the event loop
        } catch (...) {
          error = std::current_exception();
        }
        finish(error);
      });
    } catch (const SystemError&) {
      finish(std::current_exception());
    }
  }

  void accept() {
    accepting_ = true;
    listener_.async_wait(Descriptor::wait_read, [this](const AsioError&) {
      accepting_ = false;
      Fd socket = acceptor_.accept(listener_.native_handle());
      if (!socket && errno != EAGAIN) return;  // out of descriptors, perhaps: the next tick tries again
      accept();
      if (socket) admit(std::move(socket));
    });
  }

  void admit(Fd socket) {
    const uid_t uid = peer_uid(socket.get());
    if (uid != ::geteuid() || connections_.size() >= kMostConnections) {
      const std::string why =
          uid != ::geteuid() ? cat("it serves user ", ::geteuid(), ", not user ", uid) : "it has too many";
      log::warning("refused a connection: ", why);
      return refuse_connection(socket, why);
    }
    connections_.push_back(std::make_shared<Connection>(io_, node_, after_event_, std::move(socket)));
    connections_.back()->read();
    busy_at_s_ = monotonic_seconds();
  }

  void tick() {
    timer_.expires_after(kTick);
    timer_.async_wait([this](const AsioError&) { tick(); });
    if (!accepting_) accept();
    std::erase_if(connections_, [](const auto& connection) { return connection->check(); });
    const bool has_clients = std::ranges::any_of(
        connections_, [this](const auto& connection) { return !node_.is_follower(*connection); });
    if (has_clients || !node_.is_idle() || !commands_.is_idle()) busy_at_s_ = monotonic_seconds();
    if (options_.exit_when_idle && monotonic_seconds() - busy_at_s_ > idle_exit_s_) node_.stop(false);
    node_.on_tick();
    after_event_();
    report();
  }

  void wait_for_signal() {
    signals_.async_wait([this](const AsioError&, int number) {
      wait_for_signal();
      if (number == SIGHUP) return reload();
      log::info("got signal ", number, ": persisting every run's newest snapshot");
      // Only a second signal gives up on a disk that fails.
      node_.stop(node_.is_stopping());
      after_event_();
    });
  }

  ServerOptions options_;
  double idle_exit_s_ = 0;
  int reloads_ = 0;
  Value config_error_;
  double busy_at_s_ = monotonic_seconds();
  bool accepting_ = false;
  asio::io_context io_;
  Descriptor listener_;
  Acceptor acceptor_;
  asio::steady_timer timer_{io_};
  asio::signal_set signals_{io_, SIGTERM, SIGINT, SIGHUP};
  const std::function<void(Work, Completion)> background_ = [this](Work work, Completion completion) {
    run_in_background(std::move(work), std::move(completion));
  };
  systemd::Heartbeat heartbeat_;
  RingStore store_;
  Commands commands_;
  MetricsEndpoint endpoint_;
  Node node_;
  std::list<std::thread> threads_;
  std::vector<std::shared_ptr<Connection>> connections_;
  const std::function<void()> after_event_ = [this] {
    node_.advance();
    if (!node_.may_exit()) return;
    commands_.finish_within(node_.is_forced() ? 0 : kCommandGrace_s);
    if (threads_.empty()) io_.stop();
  };
};

}  // namespace

int serve(systemd::Inheritance inheritance, const Config& config, const ServerOptions& options) {
  return Server(std::move(inheritance), config, options).run();
}

void refuse_connection(const Fd& socket, const std::string& why) {
  Channel channel(socket.get());
  channel.enqueue({0, protocol::Failure{ErrorCode::daemon, "the daemon refused the connection: " + why}});
  try {
    channel.flush();
  } catch (const Disconnected&) {
    return;
  }
}

}  // namespace ckptd
