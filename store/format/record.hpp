#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ckptd/info.hpp"
#include "common/state/checkpoint_id.hpp"
#include "common/state/rank_set.hpp"

namespace ckptd {

// What can be said of a checkpoint after its commit. Each is an empty file under marks/.
struct Marks {
  bool pinned = false;
  bool regular = false;  // it was temporary, and then the trainer asked for it
  bool protect = false;  // it came just before trouble
  CKPTD_FIELDS(pinned, regular, protect)

  void add(const Marks& more) {
    *this = {pinned || more.pinned, regular || more.regular, protect || more.protect};
  }
};

// The commit record, metadata.json.
struct Record {
  CheckpointId id;
  std::uint64_t nonce = 0;
  double time = 0;
  std::string reason;
  std::string detail;
  Metrics metrics;
  Value metadata;
  std::uint64_t raw_bytes = 0;
  std::uint64_t written_bytes = 0;
  bool validated = false;
  bool temporary = false;
  bool protect = false;
  bool healthy = true;
  std::vector<std::string> manifests;          // each rank's checksum
  std::map<std::string, std::uint64_t> packs;  // all that it needs, with their sizes
  std::string shared;                          // with several ranks, the checksum of shared.manifest
  std::uint32_t format_version = 0;            // of the file that it was read from
  // Set if it is only one node's share of the checkpoint: the job's size, and its rank for each manifest.
  std::uint32_t job_size = 0;
  std::vector<std::uint32_t> job_ranks;

  [[nodiscard]] bool is_share() const { return job_size != 0; }
  [[nodiscard]] std::uint32_t size_of_job() const { return is_share() ? job_size : manifests.size(); }
  [[nodiscard]] RankSet ranks() const {
    return is_share() ? RankSet(job_ranks) : RankSet::all(manifests.size());
  }
  // The paths of its manifests, with shared.manifest.
  [[nodiscard]] std::vector<std::string> manifest_paths() const;

  // Has all that `info` needs, and is small at any number of ranks.
  [[nodiscard]] Record summary() const;

  // Throws TooLarge.
  [[nodiscard]] std::string serialize() const;
  // Throws CorruptCheckpoint, naming `label`.
  static Record parse(std::string_view text, std::string_view label);

  [[nodiscard]] CheckpointInfo info(const std::string& root, const Marks& marks) const;
};

// Takes the record's name when a checkpoint is given up.
std::string given_up_marker();
// In any format version.
bool is_given_up_marker(std::string_view text);

std::uint64_t parse_hex(const std::string& text);
// Throws Error unless the value is an integer from 0 to `limit`.
std::uint64_t natural(const Value& value, std::uint64_t limit = INT64_MAX);

}  // namespace ckptd
