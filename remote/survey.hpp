#pragma once

// Finding out what a remote holds. It has the layout of a run's directory, and also claims/, in which each
// attempt that uploads first leaves an empty file. Only the newest attempt there may write. Attempt numbers
// also rise where the remote does not see it, so a higher one may claim only if it knows of the last claim.

#include <memory>

#include "remote/rclone.hpp"
#include "store/format/catalog.hpp"

namespace ckptd::remote {

// No retry can help: the remote is another run's or another job's, or the directory is gone.
class Refusal : public Error {
 public:
  using Error::Error;
};

// One of the run directory's locks. Its holder signals at each beat of its monitor, so that those who wait
// can tell slow work from a hang.
class HeartbeatLock {
 public:
  // Throws when another holder shows nothing for twice as long as rclone may stall.
  HeartbeatLock(Disk& disk, const char* path, double timeout_s, Monitor& monitor);
  void confirm() const { lock_->confirm(); }  // see FileLock

 private:
  std::unique_ptr<FileLock> lock_;
  double shown_at_s_ = 0;
  std::optional<BeatListener> listener_;
};

// What all work with a remote needs: the run's directory, the way to its remote, and the work's monitor.
struct Context {
  // `directory` is the disk's, and must stay open.
  Context(std::shared_ptr<Disk> run_disk, int directory, const Options& chosen, const std::string& id,
          std::uint32_t umask, Monitor& work_monitor);

  HeartbeatLock lock(const char* path);

  std::shared_ptr<Disk> disk;
  Options options;
  std::string run_id;
  Monitor& monitor;
  Rclone rclone;
};

struct Claim {
  std::uint32_t attempt = 0;
  std::uint64_t nonce = 0;
  std::string uuid;

  [[nodiscard]] std::string path() const;
  static std::optional<Claim> parse(std::string_view path);
};

// What has been uploaded from here that is no checkpoint, in the remote's layout.
inline constexpr const char* kSent = "remote/sent";

// The parts of "checkpoints/ID/NAME" or "marks/ID.NAME".
struct CheckpointFile {
  CheckpointId id;
  std::string name;
};
std::optional<CheckpointFile> checkpoint_file_at(std::string_view path);
// Empty unless the path is that of a pack.
std::string pack_at(std::string_view path);

struct Survey {
  Listing files;
  Catalog catalog;                       // with the local notes applied
  std::map<CheckpointId, Entry> broken;  // those of its damaged checkpoints whose records can be read
  std::set<CheckpointId> dropped;        // whose records are still to be removed
  std::uint32_t newest_attempt = 0;      // that any name there has
  std::vector<Claim> newest_claims;      // on that attempt
  bool is_ours = false;                  // there are such, and all were made from this directory
  // The first attempt that has claimed the remote without this directory's knowing.
  std::optional<std::uint32_t> unseen_attempt;
  std::string uuid;
  History local;

  // Whether the file is listed with that size.
  [[nodiscard]] bool has(const std::string& path, std::uint64_t size_bytes) const;
};

struct SurveyOptions {
  // Without a live job: an empty directory becomes the remote's run, and one that is behind takes its
  // run.json. Attempts that begin later know of the remote's claims.
  bool adopt = false;
  std::uint32_t unwritten_attempt = 0;      // of a snapshot that is only in memory so far
  std::optional<Retention> retention;       // to record in place of the last
  std::map<std::string, std::string> sent;  // files just uploaded, which need not be read back
};

// Lists the remote, reads the records that are new, and brings the catalog up to date. It writes nothing to
// the remote, and nothing of the local run before it has found both to be the same.
Survey survey(Context& context, const SurveyOptions& options = {});

}  // namespace ckptd::remote
