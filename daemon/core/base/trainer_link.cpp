#include "daemon/core/base/trainer_link.hpp"

#include "common/os/assert.hpp"

namespace ckptd {

void TrainerLink::recover(Stage stage, const ProcessId& process, std::shared_ptr<Peer> stand_in) {
  CKPTD_ASSERT(stage_ == Stage::closed && stage != Stage::opening && stage != Stage::open);
  CKPTD_ASSERT((stage == Stage::awaited) == (stand_in != nullptr));
  stage_ = stage;
  peer_ = std::move(stand_in);
  process_ = process;
  opened_at_s_ = changed_at_s_ = services_.now_s();
}

void TrainerLink::begin_opening(std::shared_ptr<Peer> peer, const ProcessId& process) {
  // Only a process that connects again replaces a trainer that is present.
  CKPTD_ASSERT(!is_present() || process.fields() == process_.fields());
  stage_ = Stage::opening;
  peer_ = std::move(peer);
  control_.reset();
  process_ = process;
  changed_at_s_ = services_.now_s();
}

Fd TrainerLink::finish_opening() {
  // It is open already if the same connection had two requests for the run under way.
  CKPTD_ASSERT(stage_ == Stage::opening || stage_ == Stage::open);
  opened_at_s_ = services_.now_s();
  constexpr std::size_t kControlBytes = (sizeof(ControlPage) / kBlockBytes + 1) * kBlockBytes;
  auto control = SharedMemory::create("ckptd-control", kControlBytes);
  control.commit_pages(0, kControlBytes);
  Fd descriptor = duplicate(control.fd());
  control_.emplace(std::move(control));
  stage_ = Stage::open;
  return descriptor;
}

void TrainerLink::turn_away() {
  CKPTD_ASSERT(stage_ == Stage::opening);
  stage_ = Stage::closed;
  peer_.reset();
}

void TrainerLink::end(bool crashed) {
  CKPTD_ASSERT(is_present());
  safe_step_ = safe_step();
  stage_ = crashed ? Stage::crashed : Stage::closed;
  peer_.reset();
  control_.reset();
  if (const auto seat = std::exchange(seat_, nullptr)) seat->is_gone = 1;
  changed_at_s_ = services_.now_s();
}

std::optional<CheckpointId> TrainerLink::safe_step() const {
  if (!is_open()) return safe_step_;
  const std::uint32_t attempt = control().safe_attempt;
  if (attempt == 0) return std::nullopt;
  return CheckpointId{attempt, control().safe_step};
}

void TrainerLink::tell(protocol::Body event, std::vector<Fd> fds) const {
  if (is_open()) peer_->send({0, std::move(event), std::move(fds)});
}

ControlPage& TrainerLink::control() const {
  CKPTD_ASSERT(is_open());
  return control_page(*control_);
}

}  // namespace ckptd
