#pragma once

// A file system in memory that promises no more than POSIX does. At a power cut it keeps, drops or tears each
// unsynced write, and keeps or forgets each unsynced change to a directory. A failed sync loses its writes
// for good. Transfers come up short and finish out of order. One seed decides all of it.

#include <functional>
#include <map>
#include <mutex>
#include <random>

#include "store/disk/disk.hpp"

namespace ckptd::test {

class Volume {
 public:
  // One process's use of the volume. Once it is dead, all that it tries fails, and its locks are free.
  struct Process {
    bool dead = false;
    bool lags = false;  // its listings show only what it made itself, or what was there when it began
    std::uint64_t began = 0;
  };

  // Anything that changes the volume or syncs it.
  struct Operation {
    std::string_view
        verb;  // create, write, truncate, sync, close, mkdir, syncdir, rename, link, remove, rmdir
    std::string path;
    Process& process;
  };
  static constexpr int kPretend = -1;

  explicit Volume(std::uint64_t seed);

  std::shared_ptr<Process> start_process(bool lags = false);
  std::shared_ptr<Disk> mount(const std::shared_ptr<Process>& process);
  std::shared_ptr<Disk> mount() { return mount(start_process()); }
  // Kills every process.
  void cut_power();

  // Runs before each operation, and may cut the power or kill. It returns 0, an errno, or kPretend to have
  // the operation report success undone.
  std::function<int(const Operation&)> intercept;

 private:
  struct Node;
  class Mount;
  class OpenFile;
  class Queue;
  class Lock;

  void settle(Node& node, int keep_percent);

  std::recursive_mutex mutex_;
  std::mt19937_64 fate_;    // of what is unsynced
  std::mt19937_64 timing_;  // of writes; reads come from several threads, and must not use either
  std::shared_ptr<Node> root_;
  std::vector<std::weak_ptr<Process>> processes_;
  std::uint64_t names_made_ = 0;
};

}  // namespace ckptd::test
