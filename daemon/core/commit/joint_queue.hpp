#pragma once

#include <map>

#include "daemon/core/base/ring.hpp"
#include "daemon/core/commit/joint_write.hpp"

namespace ckptd {

// One rank's owed snapshots that belong to joint commits. While they wait for other ranks it looks at the
// directory now and then, so that waiting takes up no turn at the disk and holds up no other snapshot.
class JointQueue {
 public:
  struct Item {
    std::shared_ptr<JointWrite> write;  // used by one piece of background work at a time
    SnapshotHeader header;
    bool ready = true;  // for a turn, or in one
    bool assigned = false;
    bool delivered = false;
    double news_at_s = 0;
    double busy_s = 0;
  };

  JointQueue(const Services& services, const Ring& ring) : services_(services), ring_(ring) {}

  // Null before the snapshot's first turn.
  [[nodiscard]] const Item* find(std::uint64_t sequence) const;
  Item& begin_turn(std::uint64_t sequence, const std::shared_ptr<Disk>& disk, const SnapshotHeader& header);
  // For a turn that ended in a wait for other ranks.
  void end_turn(std::uint64_t sequence, double took_s);
  void erase(std::uint64_t sequence) { items_.erase(sequence); }
  [[nodiscard]] JointWrite::Situation situation(const SlotState& state) const;

  // With `exiting`, it stops looking for the parts that are left to the other ranks.
  void look(bool exiting);
  [[nodiscard]] bool is_looking() const { return looking_; }
  // Whether a daemon that is to exit has done its share, and has waited long enough for the rest.
  [[nodiscard]] bool is_left_to_others(std::uint64_t sequence) const;
  // Whether every snapshot here waits for other ranks, and none of those has made progress lately.
  [[nodiscard]] bool is_stalled() const;
  [[nodiscard]] std::uint64_t progress() const { return progress_; }  // of the other ranks

  bool uploads_commit = false;      // so an exiting daemon stays for as long as the other ranks advance
  std::uint32_t live_attempt = 0;   // that of the trainer which is here
  std::uint64_t leaving_up_to = 0;  // the newest snapshot that was owed because the daemon is to exit

 private:
  void note(Item& item);

  const Services& services_;
  const Ring& ring_;
  std::map<std::uint64_t, Item> items_;
  bool looking_ = false;
  std::uint64_t progress_ = 0;
};

}  // namespace ckptd
