#include "daemon/core/node/neighbours.hpp"

#include <algorithm>

namespace ckptd {

void Neighbours::seat(Run& run, const Reply& reply) {
  std::vector<std::uint32_t> ranks;
  for (const Run* other : runs_.in(run.directory())) {
    if (other->has_trainer() && !other->is_copy() && other->attempt() == run.attempt())
      ranks.push_back(other->rank());
  }
  std::ranges::sort(ranks);
  const auto position = static_cast<std::size_t>(std::ranges::find(ranks, run.rank()) - ranks.begin());
  const std::size_t seat = position % Seat::kMostSeats;
  ranks.erase(ranks.begin(), ranks.begin() + static_cast<std::ptrdiff_t>(position - seat));
  ranks.resize(std::min(ranks.size(), Seat::kMostSeats));
  if (ranks.size() == 1) return reply(protocol::Seated{});

  std::erase_if(boards_, [](const auto& item) { return item.second.expired(); });
  auto& known = boards_[{run.attempt().nonce, ranks}];
  auto board = known.lock();
  if (!board)
    known = board =
        std::make_shared<SharedMemory>(SharedMemory::create("ckptd-board", ranks.size() * sizeof(Seat)));
  std::vector<Fd> fds;
  fds.push_back(duplicate(board->fd()));
  run.seat_trainer({board, &seats_of(*board)[seat]});
  reply(protocol::Seated{std::move(ranks)}, std::move(fds));
}

void Neighbours::lend(const Run& borrower, const protocol::Borrow& request, const Reply& reply) const {
  const Run* lender = nullptr;
  for (const Run* other : runs_.rings_beside(borrower)) {
    if (request.ring ? runs_.key_of(*other) == *request.ring
                     : other->rank() == request.rank && !other->is_copy())
      lender = other;
  }
  reply(protocol::Done{}, lender != nullptr ? lender->ring().descriptors() : std::vector<Fd>());
}

protocol::Holdings Neighbours::list(const Run& asker, const protocol::ListHoldings& request) const {
  protocol::Holdings holdings;
  for (const Run* run : runs_.rings_beside(asker)) {
    const auto snapshots = run->ring().snapshots();
    for (const auto& [slot, state] : snapshots) {
      const auto header = slot->header(state.sequence);
      if (!header || state.streamed || !header->has_possible_ranks() ||
          (request.id && header->id != *request.id))
        continue;
      holdings.snapshots.push_back({runs_.key_of(*run), run->request().place.role, header->in_job(),
                                    state.sequence, state.tentative, state.owed, state.durable,
                                    slot == snapshots.back().slot});
    }
  }
  return holdings;
}

void Neighbours::forget(const Run& asker, const protocol::Forget& request) const {
  for (const Run* run : runs_.rings_beside(asker)) {
    for (const SlotView& view : run->ring().snapshots()) {
      const auto header = view.slot->header(view.state.sequence);
      if (header && header->id.attempt <= request.attempt) Ring::forget(view);
    }
  }
}

}  // namespace ckptd
