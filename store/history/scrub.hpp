#pragma once

#include <unordered_set>

#include "store/format/history.hpp"

namespace ckptd {

// Reads a run's stored chunks over and over, newest checkpoint first, a little at a time. It marks damaged
// packs, so that the next checkpoint writes their chunks afresh. For one thread at a time.
class Scrub {
 public:
  struct Findings {
    std::uint64_t read_bytes = 0;
    std::vector<std::string> faults;  // each is reported once
  };

  Findings advance(Disk& disk, std::uint64_t about_bytes);

 private:
  void take_next_part(Disk& disk, Findings& findings);
  void note(Disk& disk, const std::string& subject, const std::string& fault, Findings& findings);

  std::vector<CheckpointId> left_;  // of this round; the last is being read
  std::uint32_t next_rank_ = 0;
  Manifest part_;
  std::size_t next_chunk_ = 0;
  std::unordered_set<std::uint64_t> seen_;  // this round's pieces, since checkpoints share them
  std::set<std::string> reported_;
};

}  // namespace ckptd
