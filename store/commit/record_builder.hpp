#pragma once

#include <string>
#include <unordered_map>
#include <unordered_set>

#include "store/format/manifest.hpp"
#include "store/format/record.hpp"

namespace ckptd {

// The record of a checkpoint that has this one part. `bytes` is the manifest's file.
Record record_of_part(const Manifest& manifest, std::string_view bytes);

// Builds a joint commit's record from the ranks' parts, one at a time, so that their manifests are never all
// in memory.
class RecordBuilder {
 public:
  // `lent` has the chunks that the parts may borrow.
  explicit RecordBuilder(HashSet lent) : lent_(std::move(lent)) {}

  // In the order of the ranks.
  void add(const Manifest& manifest, std::string_view bytes);
  // The record, and the file of SharedChunks. Throws CorruptCheckpoint when no part stores a borrowed chunk.
  std::pair<Record, std::string> finish();

 private:
  void add_chunks(const Manifest& manifest);

  HashSet lent_;  // until a part is found to store it
  HashSet borrowed_;
  HashSet arrays_;
  Record record_;
  SharedChunks shared_;
  std::unordered_map<std::string, std::uint32_t> pack_numbers_;
  std::vector<std::unordered_set<std::uint64_t>> live_offsets_;  // by pack
};

}  // namespace ckptd
