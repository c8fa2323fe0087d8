#pragma once

// The locks that keep a run's writers, deleters and pins apart.
//
// flock alone will not do: it is local to a node on GPFS and on many FUSE mounts, and Lustre may lack it. So
// on a file system that may be shared, a holder also keeps an empty file beside the lock, its claim:
//   1. it makes its claim, and then lists the directory;
//   2. if another node has a claim there, it removes its own and tries again later.
// Of two that do so at once, at least one sees the other. The name holds the time of the claim's last
// renewal, so that a lost node's claim lapses as its lease does. A holder that was only frozen learns of that
// from FileLock::confirm.

#include <functional>
#include <memory>
#include <string>

#include "store/disk/disk.hpp"

namespace ckptd {

inline constexpr double kLeaseRenewal_s = 10;
inline constexpr double kLeaseLapse_s = 50;

// Both throw Error when another process keeps it for `timeout_s`. `disk` must outlive the lock. Freeing space
// needs the write and pin locks, so where there is no room to make their files, they are granted unenforced.
std::unique_ptr<FileLock> lock_on_all_nodes(Disk& disk, const std::string& path, double timeout_s,
                                            const std::function<void()>& on_wait = {});
std::unique_ptr<FileLock> lock_on_this_node(Disk& disk, const std::string& path, double timeout_s);

}  // namespace ckptd
