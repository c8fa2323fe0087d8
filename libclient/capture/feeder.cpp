#include "libclient/capture/feeder.hpp"

#include <algorithm>

#include "common/os/scope.hpp"

namespace ckptd {

Feeder::Feeder(Slot& slot, const SlotLayout& layout, const ChunkTable& cells, double device_timeout_s)
    : slot_(std::static_pointer_cast<Slot>(slot.shared_from_this())),
      layout_(layout),
      cells_(cells),
      piece_starts_(cut_into_pieces(layout.places)),
      reader_(layout, device_timeout_s) {
  StreamWindow& window = slot.window();
  for (auto& cell : window.cells) cell.asked = cell.filled = 0;
  window.is_closed = 0;
}

void Feeder::close() {
  if (!std::exchange(is_over_, true)) slot_->window().is_closed = 1;
}

bool Feeder::run(Session& session, const Ticket& ticket) {
  const AtScopeExit end([this] { close(); });
  const std::string what = cat("step ", ticket.id.step, " to be written");
  Deadline deadline = session.deadline();
  while (!is_over_) {
    const SlotState state = slot_->state();
    const bool is_there = state.holds(ticket.sequence);
    if (is_there && state.durable) return is_durable_ = true;
    if (!is_there || !state.owed) {
      // The answer comes after any news of why.
      session.request(protocol::Flush{}, what);
      if (session.committed(ticket)) return is_durable_ = true;
      session.raise_write_failure();
      return false;
    }
    session.raise_write_failure();
    answer_requests() ? deadline.check(session.control()->progress, what) : session.pause(deadline, what);
  }
  return is_durable_;
}

bool Feeder::answer_requests() {
  StreamWindow& window = slot_->window();
  std::vector<std::uint64_t> requests;
  for (std::size_t cell = 0; cell < cells_.refs.size(); ++cell) {
    const std::uint64_t asked = window.cells[cell].asked;
    const std::uint64_t piece = StreamWindow::piece_of(asked);
    if (asked != window.cells[cell].filled && piece + 1 < piece_starts_.size() &&
        piece % cells_.refs.size() == cell)
      requests.push_back(asked);
  }
  std::ranges::sort(requests, {}, StreamWindow::piece_of);
  for (const std::uint64_t request : requests) {
    const std::uint64_t piece = StreamWindow::piece_of(request);
    const std::size_t cell = piece % cells_.refs.size();
    std::byte* to = cells_.bytes_of(cell).data();
    cuda::Pins& pins = pins_of(*cells_.blocks[cells_.refs[cell].block]);
    for (std::size_t i = piece_starts_[piece]; i < piece_starts_[piece + 1];
         to += layout_.places[i++].size_bytes)
      reader_.copy(layout_.places[i], to, pins);
    window.cells[cell].filled = request;
  }
  return !requests.empty();
}

}  // namespace ckptd
