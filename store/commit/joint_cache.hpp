#pragma once

#include <memory>
#include <unordered_map>

#include "common/os/mutex.hpp"
#include "store/chunks/parent.hpp"

namespace ckptd {

// The files that every rank of one joint commit reads, and that grow with the job. The ranks on one daemon
// share this, so that together they parse each once. Every call still reads the file, and so sees what the
// disk holds now. Threads may share it.
class JointCache {
 public:
  struct Committed {
    Record record;
    Record summary;
  };
  // An Assignment, indexed.
  struct Shares {
    std::uint64_t nonce = 0;
    std::optional<CheckpointId> parent;
    std::unordered_map<Hash, std::uint32_t, HashBits> lenders;
  };

  // Each is null when there is none, and throws CorruptCheckpoint.
  std::shared_ptr<const Committed> committed(Disk& disk, const CheckpointId& id);
  std::shared_ptr<const ParentCheckpoint> parent(Disk& disk, const CheckpointId& id);
  std::shared_ptr<const Shares> shares(Disk& disk, const CheckpointId& id);

 private:
  template <class T>
  class Parsed {
   public:
    // Calls `parse` unless the bytes are those of the last call.
    template <class Parse>
    std::shared_ptr<const T> of(const std::optional<std::string>& bytes, Parse parse) {
      if (!bytes) return nullptr;
      const Hash hash = hash_of(*bytes);
      const Lock lock(mutex_);
      if (!value_ || hash != hash_) value_ = parse(*bytes);
      hash_ = hash;
      return value_;
    }

   private:
    Mutex mutex_;
    Hash hash_ CKPTD_GUARDED_BY(mutex_){};
    std::shared_ptr<const T> value_ CKPTD_GUARDED_BY(mutex_);
  };

  Parsed<Committed> committed_;
  Parsed<ParentCheckpoint> parent_;
  Parsed<Shares> shares_;
};

}  // namespace ckptd
