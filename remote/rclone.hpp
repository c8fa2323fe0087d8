#pragma once

// The only way to a remote: rclone, as a child process.

#include <atomic>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "remote/address.hpp"

namespace ckptd::remote {

// Lets other threads see that work with a remote is alive, and cancel it.
struct Monitor {
  std::atomic<bool> cancelled = false;
  std::atomic<std::uint64_t> beats = 0;     // counts up while the work advances or waits within a deadline
  std::atomic<std::uint64_t> progress = 0;  // only while it advances
  std::atomic<std::uint64_t> sent_bytes = 0;
  std::function<void()> on_beat;

  // Throws once the work is cancelled.
  void beat(bool advanced);
};

// Adds a callback to a monitor's `on_beat` while it lives. For the thread that does the work.
class BeatListener {
 public:
  BeatListener(Monitor& monitor, std::function<void()> on_beat);
  BeatListener(const BeatListener&) = delete;
  BeatListener& operator=(const BeatListener&) = delete;
  ~BeatListener() { monitor_.on_beat = std::move(earlier_); }

 private:
  Monitor& monitor_;
  std::function<void()> earlier_;
};

// Sizes by path. A directory's path ends in a slash.
using Listing = std::map<std::string, std::uint64_t>;
using Paths = std::vector<std::string>;

// From lines of "SIZE;PATH". Empty if there is any other.
std::optional<Listing> parse_listing(std::string_view text);

// Each call starts one rclone, which dies with this process, and throws Error when that fails or makes no
// progress for `timeout_s`. Remote paths are below the run's URL, and local ones below `directory`.
class Rclone {
 public:
  // Throws when there is no such program.
  Rclone(Options options, const std::string& run_id, int directory, std::uint32_t umask, Monitor& monitor);

  // Such as "the remote "s3:bucket/run"", without credentials.
  [[nodiscard]] std::string label() const;
  std::string version();
  // Whether remote.url, or else its bucket, can be listed.
  bool exists();
  // Uploads a small file and removes it again, as a run does with its own.
  void try_writing();
  // Empty for a run that is not there. Throws unless its place `exists`.
  Listing list();
  // Sends all of them, whatever is there. `from` is a directory, and so is `to` unless it is empty.
  void upload(const std::string& from, const std::string& to, const Paths& names);
  // Passes over what is missing.
  void download(const Paths& paths, const std::string& to);
  void remove(const Paths& paths);
  void remove_empty_directories(const std::string& below);

 private:
  struct Result;
  Result run(std::string_view purpose, std::vector<std::string> words, const Paths& operands,
             const Paths& files, bool may_be_missing = false, const std::string& other_url = {});

  Options options_;
  std::string url_;
  std::string program_;
  int directory_;
  std::uint32_t umask_;
  Monitor& monitor_;
};

}  // namespace ckptd::remote
