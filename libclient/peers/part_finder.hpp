#pragma once

#include "libclient/peers/inventory.hpp"
#include "libclient/peers/part_client.hpp"
#include "libclient/peers/remote_files.hpp"

namespace ckptd {

// Finds the parts of one step for a restore: on this node, on the others, or else on the remote.
class PartFinder {
 public:
  PartFinder(const PeerContext& context, const Group& group, const Conversation& conversation,
             PartServer& server, KnownStep step, std::function<void()> on_wait);

  [[nodiscard]] const KnownStep& step() const { return step_; }
  // All ranks call it together, each with the parts that it may want. With `only_own`, that is its own,
  // unless this node has it. Other nodes then serve those parts until this is destroyed.
  void locate(RankSet wanted, bool only_own);
  // Null if nobody has it. Throws CorruptCheckpoint, and passes over that copy from then on.
  std::shared_ptr<const HeldPart> open(std::uint32_t rank);
  void read(std::uint32_t rank, const ReadOptions& options);
  // Lower for a part that costs less to read.
  [[nodiscard]] std::uint32_t distance_of(std::uint32_t rank);

  // Whether a copy has been passed over since the last `locate`, so that another try may do better.
  [[nodiscard]] bool has_new_exclusions() const { return has_new_exclusions_; }
  // The farthest from which anything has been read.
  [[nodiscard]] std::optional<Source> source() const { return source_; }
  // Of the copies that could not even be opened.
  std::vector<std::string> take_faults() { return std::exchange(faults_, {}); }

 private:
  // One copy of a part.
  struct Copy {
    std::uint32_t rank = 0;
    std::uint32_t node = 0;  // kRemote for the remote
    std::uint64_t key = 0;   // of its ring or its folder
    CKPTD_FIELDS(rank, node, key)
    bool operator==(const Copy&) const = default;
  };
  struct Wishes;
  struct Holder {
    Copy copy;
    std::uint32_t server = 0;
    bool is_on_disk = false;
    CKPTD_FIELDS(copy, server, is_on_disk)
  };
  struct Holders;
  struct Local {
    Copy copy;
    Source source;
    bool is_on_disk;
    std::function<std::shared_ptr<HeldPart>()> open;
  };
  struct Opened {
    std::shared_ptr<const HeldPart> part;
    Copy copy;
    Source source;
    bool is_on_disk;
    bool is_local = false;
  };
  static constexpr std::uint32_t kRemote = UINT32_MAX;

  void list_local();
  std::shared_ptr<HeldPart> open_holding(const protocol::Holding& holding);
  void resolve_borrowed(const protocol::Holding& borrower, ChunkTable& table);
  const Opened* open_local(std::uint32_t rank);
  const Opened* open_anywhere(std::uint32_t rank);
  [[nodiscard]] bool is_excluded(const Copy& copy) const;
  void exclude(const Copy& copy);
  void note_source(Source source);

  const PeerContext& context_;
  const Group& group_;
  const Conversation& conversation_;
  PartServer& server_;
  PartClient client_;
  KnownStep step_;
  std::function<void()> on_wait_;

  std::vector<protocol::Holding> holdings_;
  std::optional<std::multimap<std::uint32_t, Local>> local_;  // by rank, best first
  std::map<std::uint32_t, Holder> holders_;
  std::map<std::string, RemoteParts> remotes_;
  std::map<std::uint32_t, Opened> opened_;
  std::vector<std::shared_ptr<const void>> offered_;
  std::vector<Copy> excluded_;
  bool has_new_exclusions_ = false;
  std::optional<Source> source_;
  std::vector<std::string> faults_;
};

}  // namespace ckptd
