#include "daemon/core/node/neighbours.hpp"

#include <algorithm>

namespace ckptd {

void Neighbours::seat(Run& run, const Reply& reply) {
  std::vector<std::uint32_t> ranks;
  for (const Run* other : runs_.in(run.directory())) {
    if (other->has_trainer() && other->attempt() == run.attempt()) ranks.push_back(other->rank());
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
  // A directory that was emptied may still have the rings of an earlier run.
  const Run* lender = nullptr;
  for (const Run* other : runs_.in(borrower.directory())) {
    if (other->rank() == request.rank && other->uuid() == borrower.uuid()) lender = other;
  }
  reply(protocol::Done{}, lender != nullptr ? lender->ring().descriptors() : std::vector<Fd>());
}

}  // namespace ckptd
