#include "libclient/follow/ring_feed.hpp"

#include <algorithm>

#include "common/ipc/socket.hpp"
#include "common/os/system.hpp"
#include "libclient/session/session.hpp"

namespace ckptd {
namespace {

constexpr double kAfterTrouble_s = 5;

}  // namespace

RingFeed::RingFeed(Warn warn, std::function<void()> on_wait)
    : warn_(std::move(warn)), on_wait_(std::move(on_wait)) {}

std::optional<LiveSnapshot> RingFeed::newest(int directory, const protocol::Follow& request,
                                             double patience_s) {
  const double until_s = monotonic_seconds() + request.wait_s;
  try {
    if (!link_ && monotonic_seconds() >= connect_at_s_) {
      socket_path_ = daemon_socket_path();
      link_ = Link::connect(socket_path_);
    }
    if (link_) {
      const protocol::Offer offer = ask(directory, request, patience_s);
      trouble_.clear();
      return offer.parts.empty() ? std::nullopt : map(offer, patience_s);
    }
  } catch (const Overtaken&) {
    throw;
  } catch (const Disconnected&) {
    disconnect();
  } catch (const Error& error) {
    disconnect();
    if (std::exchange(is_in_hook_, false)) throw;
    connect_at_s_ = monotonic_seconds() + kAfterTrouble_s;
    if (std::exchange(trouble_, error.what()).empty())
      warn_(cat("reading only the run's checkpoints, since its snapshots are out of reach: ", trouble_));
  } catch (...) {
    disconnect();  // the answer may still come
    is_in_hook_ = false;
    throw;
  }
  sleep_seconds(std::max(0.0, until_s - monotonic_seconds()));
  return std::nullopt;
}

protocol::Offer RingFeed::ask(int directory, protocol::Follow request, double patience_s) {
  const double until_s = monotonic_seconds() + request.wait_s;
  while (true) {
    request.wait_s = warmer_.has_work() ? 0 : std::max(0.0, until_s - monotonic_seconds());
    std::vector<Fd> fds;
    fds.push_back(duplicate(directory));
    auto answer = call(request, std::move(fds), request.wait_s + patience_s);
    auto& offer = answer_of<protocol::Offer>(answer);
    if (!offer.parts.empty() || monotonic_seconds() >= until_s) return std::move(offer);
    warmer_.work({});
  }
}

protocol::Message RingFeed::call(protocol::Body request, std::vector<Fd> fds, double limit_s) {
  // Counted in turns of the wait, so that time for which this process was stopped is not held against the
  // daemon.
  constexpr double kLongestTurn_s = 0.2;
  double waited_s = 0;
  double turn_began_s = monotonic_seconds();
  return link_->call(std::move(request), std::move(fds), [&] {
    const double now_s = monotonic_seconds();
    waited_s += std::min(now_s - std::exchange(turn_began_s, now_s), kLongestTurn_s);
    if (waited_s > limit_s)
      fail(ErrorCode::timeout, "the daemon at ", in_quotes(socket_path_), " does not answer");
    is_in_hook_ = true;
    if (on_wait_) on_wait_();
    is_in_hook_ = false;
  });
}

std::optional<LiveSnapshot> RingFeed::map(const protocol::Offer& offer, double patience_s) {
  std::erase_if(rings_, [&offer](const auto& ring) {
    return std::ranges::count(offer.parts, ring.first, &protocol::OfferedPart::ring) == 0;
  });
  std::vector<LiveSnapshot::Rank> ranks;
  for (const protocol::OfferedPart& part : offer.parts) {
    MappedRing& ring = rings_[part.ring];
    if (std::exchange(ring.blocks, part.blocks) != part.blocks)
      remap(ring, call(protocol::Borrow{.ring = part.ring}, {}, patience_s).fds);
    auto slot = find_block(ring.slots, part.slot);
    if (!slot) throw Overtaken(offer.id);
    ranks.push_back({std::move(slot), part.sequence, ring.segments});
  }
  return LiveSnapshot(offer, std::move(ranks));
}

void RingFeed::remap(MappedRing& ring, std::vector<Fd> fds) {
  const auto keep = [this](auto& kept, auto block, bool is_new) {
    if (is_new) cold_.push_back(block);
    kept.push_back(std::move(block));
  };
  std::erase_if(cold_, [](const auto& block) { return block.expired(); });
  const auto slots = std::exchange(ring.slots, {});
  const auto segments = std::exchange(ring.segments, {});
  for (Fd& fd : fds) {
    const std::uint64_t id = inode_of(fd.get());
    if (auto slot = find_block(slots, id)) {
      keep(ring.slots, std::move(slot), false);
    } else if (auto segment = find_block(segments, id)) {
      keep(ring.segments, std::move(segment), false);
    } else {
      SharedMemory memory(std::move(fd), SharedMemory::Access::read_only);
      const Block::Kind kind = Block::kind_of(memory);
      if (kind == Block::Kind::slot) {
        keep(ring.slots, std::make_shared<Slot>(std::move(memory)), true);
      } else if (kind == Block::Kind::segment) {
        keep(ring.segments, std::make_shared<Segment>(std::move(memory)), true);
      }
    }
  }
}

void RingFeed::warm_up() {
  for (const auto& cold : std::exchange(cold_, {})) {
    if (const auto block = cold.lock()) warmer_.add(block);
  }
}

void RingFeed::end_lease() {
  if (!link_) return;
  try {
    link_->channel().enqueue({0, protocol::EndLease{}});
    link_->channel().flush();
  } catch (const Disconnected&) {
    disconnect();
  }
}

// A daemon that was killed has not freed the rings' pages, and these mappings must not keep them.
void RingFeed::disconnect() {
  link_.reset();
  rings_.clear();
}

}  // namespace ckptd
