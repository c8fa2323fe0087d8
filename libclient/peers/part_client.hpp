#pragma once

#include "libclient/peers/part_server.hpp"

namespace ckptd {

// Pulls bytes from other ranks' servers, for one thread. Each call throws LinkLost, or CorruptCheckpoint when
// the other rank does not give what it was asked for.
class PartClient {
 public:
  using Deliver = std::function<void(const ChunkPlace&, std::span<const std::byte>)>;

  // With a `task`, whose thread it then is, it keeps to peers.max_rate.
  PartClient(const PeerContext& context, const Conversation& conversation, Tag tag,
             const Task* task = nullptr);

  Contents contents(std::uint32_t holder, const PartName& name);
  // Both check each chunk. The second puts them in their places in a ring.
  void read(std::uint32_t holder, const Contents& contents, std::vector<ChunkPlace> places,
            const Deliver& deliver);
  void read_into(std::uint32_t holder, const Contents& contents, std::vector<ChunkPlace> places,
                 const ChunkTable& table);

  // These two leave the checking to their caller.
  std::string small_file(std::uint32_t holder, const PartName& share, const std::string& path);
  void copy_file(std::uint32_t holder, const PartName& share, const std::string& path,
                 std::uint64_t size_bytes, File& to);

  // Runs before each request for bytes, and may throw an Error to end the call.
  std::function<void()> check_goes_on = [] {};

 private:
  // One request for bytes, and what becomes of its answer.
  struct Batch {
    PeerRequest request;
    std::span<std::byte> place;  // empty: in a buffer
    std::shared_ptr<Block> block;
    std::function<void(std::span<const std::byte>)> use;
  };

  [[nodiscard]] PeerRequest request_for(PeerRequest::Kind kind, const PartName& name) const;
  std::string ask_for_note(std::uint32_t holder, const PeerRequest& request);
  void read_chunks_of(std::uint32_t holder, const Contents& contents, std::vector<ChunkPlace> places,
                      const ChunkTable* table, const Deliver& deliver);
  // `next` gives the batches, and then nothing.
  void pull(std::uint32_t holder, const std::function<std::optional<Batch>()>& next);
  void keep_to_rate(std::uint64_t size_bytes);

  const PeerContext& context_;
  const Conversation& conversation_;
  Tag tag_;
  const Task* task_;
  double bytes_per_s_;  // 0: no cap
  std::uint64_t batch_bytes_;
  double may_ask_at_s_ = 0;
  MessageBuffers buffers_;
};

}  // namespace ckptd
