#pragma once

// Ranks pull the bytes that they want from each other. Each asks for a few megabytes at a time, and has made
// room for the answer before it asks. So a server keeps no state for its clients, and none can hold it up.

#include <list>
#include <map>
#include <set>

#include "libclient/peers/context.hpp"
#include "libclient/peers/held_part.hpp"
#include "store/format/record.hpp"

namespace ckptd {

// Names one rank's part, or the share that begins with that rank.
struct PartName {
  CheckpointId id;
  std::uint64_t nonce = 0;
  std::uint32_t rank = 0;
  CKPTD_FIELDS(id, nonce, rank)
  auto operator<=>(const PartName&) const = default;
  static PartName of(const SnapshotHeader& header) { return {header.id, header.nonce, header.rank_in_job()}; }
};

// It fits one frame. What the server cannot give comes as an empty note or as zeros, which fail their checks.
struct PeerRequest {
  static constexpr std::size_t kMostBytes = 8 * kMiB;
  static constexpr std::size_t kMostRanges = 256;

  enum class Kind : std::uint8_t {
    contents,    // of a part, as a note
    chunks,      // their bytes, end to end
    small_file,  // of a share on disk, as a note
    file_bytes,
    stop,
  };
  struct Range {
    std::uint32_t begin = 0;
    std::uint32_t end = 0;
    CKPTD_FIELDS(begin, end)
  };
  Kind kind = Kind::stop;
  std::uint32_t from = 0;
  Tag tag = Tag::requests;  // of the answer
  PartName name;
  std::uint64_t size_bytes = 0;
  std::vector<Range> chunks;
  std::string path;
  std::uint64_t offset = 0;
  CKPTD_FIELDS(kind, from, tag, name, size_bytes, chunks, path, offset)
};

// Memory for messages that are not sent from or received into a ring. It is reused, since new pages are slow.
class MessageBuffers {
 public:
  using Buffer = std::shared_ptr<std::vector<std::byte>>;
  Buffer take(std::size_t size_bytes);

 private:
  std::vector<Buffer> buffers_;
};

// Answers the other ranks' requests, on a thread of its own.
class PartServer {
 public:
  explicit PartServer(const PeerContext& context);

  // Serves the part to requests under that tag, for as long as the result lives.
  [[nodiscard]] std::shared_ptr<const void> offer(Tag tag, std::shared_ptr<const HeldPart> part);
  // All ranks call it together, when none will ask for more. It leaves no message pending.
  void end(const Conversation& conversation, const Task& caller);
  void stop() { task_.stop(); }
  [[nodiscard]] std::optional<protocol::Failure> failure() const { return task_.failure(); }

 private:
  struct OpenShare {
    PartName name;
    std::shared_ptr<Disk> folder;
    std::set<std::string> paths;
  };

  void serve();
  void answer(const PeerRequest& request);
  void send_chunks(const PeerRequest& request, const std::shared_ptr<const HeldPart>& part);
  void send_file_bytes(const PeerRequest& request);
  // Null unless that path is one of the share's files.
  Disk* folder_with(const PeerRequest& request);

  const PeerContext& context_;
  Mutex mutex_;
  std::map<std::pair<Tag, PartName>, std::weak_ptr<const std::shared_ptr<const HeldPart>>> parts_
      CKPTD_GUARDED_BY(mutex_);
  // These three are the thread's.
  std::list<Message> answers_;
  MessageBuffers buffers_;
  OpenShare share_;
  Task task_;
};

}  // namespace ckptd
