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
// It goes on from the files that an earlier fetch, or the ranks, have brought.
// Throws CorruptCheckpoint when the remote has no whole copy of one, and ErrorCode::not_found when neither
// side has the checkpoint any more.
Fetched fetch(Context& context, const Survey& survey, const CheckpointId& id);

// Replaces those of the local packs whose remote copies serve every local checkpoint, and returns their
// names.
std::set<std::string> mend(Context& context, const Survey& survey, const std::set<std::string>& packs);

}  // namespace ckptd::remote
