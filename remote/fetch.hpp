#pragma once

// Bringing checkpoints and packs from a remote. Nothing gets its name in the run's directory before its
// chunks have passed their checksums, and then in the order of a commit.

#include "remote/survey.hpp"

namespace ckptd::remote {

struct Fetched {
  bool is_new = false;  // the directory lacked the checkpoint
  std::size_t files = 0;
  std::uint64_t bytes = 0;
};

// Makes the checkpoint whole in the directory, fetching only the files that are missing or damaged there.
// Throws CorruptCheckpoint when the remote has no whole copy of one, and ErrorCode::not_found when neither
// side has the checkpoint any more.
Fetched fetch(Context& context, const Survey& survey, const CheckpointId& id);

// Replaces those of the local packs whose remote copies serve every local checkpoint, and returns their
// names.
std::set<std::string> mend(Context& context, const Survey& survey, const std::set<std::string>& packs);

// Reads the checkpoint's chunks that have a piece which `wanted` takes. Returns a fault for each damaged
// pack, and throws CorruptCheckpoint when a manifest is damaged.
using PieceFilter = std::function<bool(const std::string& pack, std::uint64_t offset)>;
std::map<std::string, std::string> find_damage(Disk& disk, const Record& record, Monitor& monitor,
                                               const PieceFilter& wanted);

}  // namespace ckptd::remote
