#pragma once

// Tries, in a scratch folder, every operation that a run needs of its file system.

#include <cstdint>
#include <string>

namespace ckptd {

struct FileSystem {
  std::string type;  // as `mount` shows it
  // Each is empty when nothing is lacking. Otherwise it names the operation and what came of it.
  std::string lack;              // no run can lie here
  std::string lack_among_ranks;  // only a run of one rank can
};

// Throws SystemError when `directory` cannot be written to at all. `root` is its name in messages.
FileSystem probe_file_system(int directory, const std::string& root);

// Throws Error, with the missing operation and the way out, unless a job of this size can keep its run there.
void require_file_system(int directory, const std::string& root, std::uint32_t world_size);

// What to do instead, in each of the two cases.
inline constexpr const char* kUseLocalDirectory =
    "Keep the run in a local directory, and set remote.url to have it mirrored to this storage";
inline constexpr const char* kUseClusterFileSystem =
    "Keep the run in a local directory or, with several nodes, on a file system such as NFS, Lustre or GPFS, "
    "and set remote.url to have it mirrored to this storage";

}  // namespace ckptd
