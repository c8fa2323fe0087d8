#pragma once

// A rank's own traffic with the remote, which its node's daemon carries.

#include "libclient/peers/held_part.hpp"
#include "store/disk/view.hpp"
#include "store/format/shares.hpp"

namespace ckptd {

// One folder of the run on the remote, or all of it for an empty name.
class RemoteFolder {
 public:
  using Paths = std::vector<std::string>;
  using Listing = std::map<std::string, std::uint64_t>;  // sizes by path

  RemoteFolder(Disk& disk, Session& session, std::string name)
      : disk_(disk), session_(session), name_(std::move(name)) {}

  [[nodiscard]] Listing list() const;
  // `local` is a folder of the run's directory, or empty for that itself.
  void upload(const std::string& local, const Paths& paths) const;
  // It passes over what is missing there, and what is here already.
  void download(const Paths& paths, const std::string& local) const;
  void remove(const Paths& paths) const;

 private:
  void transfer(protocol::Transfer::Verb verb, const std::string& local, const Paths& paths) const;

  Disk& disk_;
  Session& session_;
  std::string name_;
};

// A checkpoint or a share on the remote, whose files are fetched as they are needed. They stay in
// remote/incoming, where a later fetch finds them. For one thread at a time.
class RemoteParts {
 public:
  // Throws CorruptCheckpoint when the remote has no such record.
  RemoteParts(Disk& disk, Session& session, const std::string& folder, const CheckpointId& id,
              std::function<void()> on_wait);

  [[nodiscard]] const Record& record() const { return parts_->record(); }
  // By its rank in the job. It lives no longer than this. Throws CorruptCheckpoint.
  [[nodiscard]] std::shared_ptr<HeldPart> open(std::uint32_t rank);

 private:
  void fetch(const RemoteFolder::Paths& paths);

  Disk& disk_;
  RemoteFolder remote_;
  std::function<void()> on_wait_;
  std::shared_ptr<StagedDisk> staged_;
  std::optional<StoredParts> parts_;
};

}  // namespace ckptd
