#pragma once

// Copies checkpoints from one run into a new one. It changes nothing in the source, and takes no lock there.

#include <set>

#include "store/format/history.hpp"
#include "store/history/chunk_copier.hpp"

namespace ckptd {

// Retention was quicker than the copy.
class CheckpointRemoved : public Error {
 public:
  explicit CheckpointRemoved(const CheckpointId& id);
};

class CheckpointCopy {
 public:
  using OnProgress = std::function<void(std::uint64_t done_bytes, std::uint64_t total_bytes)>;

  // `sources` are directories of one run, which may each have some ranks' parts. It reads the checkpoints'
  // manifests, and opens up to `most_open_packs` of their packs, so that a live job may go on to remove them.
  // Throws CheckpointRemoved or CorruptCheckpoint.
  CheckpointCopy(const std::vector<std::shared_ptr<Disk>>& sources, const std::set<CheckpointId>& ids,
                 std::size_t most_open_packs);

  // As the sources have them, oldest first.
  [[nodiscard]] std::vector<Record> records() const;

  // Commits each into `to` in the order that archive.hpp gives, each part from the first source that has it
  // whole. Returns the new records. Throws as the constructor does.
  std::vector<Record> write(Disk& to, const OnProgress& on_progress);

  // The damage for which a source was passed over.
  [[nodiscard]] const std::vector<std::string>& faults() const { return faults_; }

 private:
  // One source's copy of a rank's part.
  struct HeldManifest {
    std::size_t source;
    std::string bytes;  // numbered as in the job, with no chunk left borrowed
  };
  struct Original {
    Entry entry;
    std::vector<std::pair<std::size_t, Record>> records;  // with their sources
    std::vector<std::vector<HeldManifest>> parts;         // by rank
  };

  void find_original(const CheckpointId& id);
  void read_manifests(const CheckpointId& id, Original& original);
  Manifest copy_part(const CheckpointId& id, const std::vector<HeldManifest>& copies, ChunkCopier& copier);
  Record commit(const Original& original, Disk& to, ChunkCopier& copier);
  void note_damage(const CheckpointId& id, std::size_t source, const CorruptCheckpoint& error);
  [[noreturn]] void give_up_on(const CheckpointId& id);

  std::vector<HeldPacks> sources_;
  std::size_t packs_left_;
  std::map<CheckpointId, Original> originals_;
  std::uint64_t done_bytes_ = 0;
  std::vector<std::string> faults_;
  std::map<CheckpointId, std::string> first_faults_;
};

}  // namespace ckptd
