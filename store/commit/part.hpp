#pragma once

// What a commit does alike for one rank and for many.

#include <memory>

#include "store/chunks/writer.hpp"
#include "store/format/history.hpp"

namespace ckptd {

struct WrittenPart {
  Manifest manifest;
  std::unique_ptr<NewPacks> packs;  // removed again unless they are kept
};

// Writes and syncs one rank's packs and their directory, and reads back what `validate` asks for. It shares
// chunks with `parent`, which may be null, unless that turns out to be damaged.
WrittenPart write_part(Disk& disk, const ChunkSource& source, const Terms& terms,
                       const ParentCheckpoint* parent, const HashSet& borrowed, const WriteOptions& options,
                       Pacer& pacer);

// Throws DamagedPack.
void check_pack_size(Disk& disk, const std::string& name, std::uint64_t size_bytes);

// Marks a committed checkpoint as regular or protected, where its record says less.
void raise_terms(Disk& disk, Entry& entry, const Terms& terms);

// Removes the files that ckptd wrote for a checkpoint that is not in the history, except its packs. `last` is
// the file that says so, and goes last.
void clear_checkpoint(Disk& disk, const CheckpointId& id, const std::string& last);

}  // namespace ckptd
