#include "daemon/core/upkeep/space.hpp"

#include "common/os/fail.hpp"

namespace ckptd {
namespace {

bool is_short_of_space(const RunTarget& target) {
  // For each rank's lease, manifest and packs, and the temporary files that they start as.
  constexpr std::uint64_t kFilesPerRank = 16;
  constexpr std::uint64_t kBytesPerRank = 64 * kKiB;
  const FreeSpace space = target.disk->free_space();
  if (space.files < kFilesPerRank * target.world_size) return true;
  const auto newest = newest_record(*target.disk);
  return newest && space.bytes < newest->written_bytes + kBytesPerRank * target.world_size;
}

}  // namespace

void retry_with_room(const std::function<void()>& work, const std::function<bool()>& free_space) {
  try {
    return work();
  } catch (const SystemError& error) {
    if (!is_out_of_space(error) || !free_space()) throw;
  }
  work();
}

void run_with_room(const std::function<void()>& work, const Deleter& deleter,
                   const std::function<bool()>& may_delete) {
  const auto free_space = [&] { return may_delete() && deleter.beside_writes().free_space(); };
  if (deleter.target().duties.maintains_directory && is_short_of_space(deleter.target())) free_space();
  retry_with_room(work, free_space);
}

}  // namespace ckptd
