#pragma once

#include <map>
#include <optional>

#include "libclient/follow/live_snapshot.hpp"
#include "libclient/session/link.hpp"
#include "libclient/session/slot_warmer.hpp"
#include "libclient/session/warn.hpp"

namespace ckptd {

// A follower's connection to this node's daemon, and the rings that it has mapped read-only. It starts no
// daemon, and takes one that is missing, silent or of another release for one that has no snapshots.
class RingFeed {
 public:
  RingFeed(Warn warn, std::function<void()> on_wait);

  // Empty if none comes within `request.wait_s`. A daemon that is silent may delay that by `patience_s`.
  // Throws Overtaken.
  std::optional<LiveSnapshot> newest(int directory, const protocol::Follow& request, double patience_s);
  void end_lease();
  // Has the rings' pages mapped during the next waits, so that later copies take no faults.
  void warm_up();

  // Why the daemon was of no use when it was last asked. Empty if it answered, or if there is none.
  [[nodiscard]] const std::string& trouble() const { return trouble_; }

 private:
  struct MappedRing {
    std::optional<std::uint64_t> blocks;  // as in protocol::OfferedPart
    std::vector<std::shared_ptr<Slot>> slots;
    Segments segments;
  };

  protocol::Offer ask(int directory, protocol::Follow request, double patience_s);
  protocol::Message call(protocol::Body request, std::vector<Fd> fds, double limit_s);
  std::optional<LiveSnapshot> map(const protocol::Offer& offer, double patience_s);
  void remap(MappedRing& ring, std::vector<Fd> fds);
  void disconnect();

  Warn warn_;
  std::function<void()> on_wait_;
  std::string socket_path_;
  std::optional<Link> link_;
  std::map<std::uint64_t, MappedRing> rings_;
  std::vector<std::weak_ptr<Block>> cold_;
  SlotWarmer warmer_;
  std::string trouble_;
  double connect_at_s_ = 0;
  bool is_in_hook_ = false;
};

}  // namespace ckptd
