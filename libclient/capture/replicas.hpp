#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "common/ipc/board.hpp"
#include "libclient/capture/layout.hpp"
#include "libclient/session/session.hpp"

namespace ckptd {

// Deals the arrays that several of a node's ranks hold alike among those ranks, so that each copies only its
// share. At each save they show each other the arrays' hashes, and all work out the same shares from those.
// A rank that cannot wait for the others keeps everything, which is never less than its share.
class Replicas {
 public:
  // Every rank of the job has opened the run by now.
  Replicas(Session& session, std::uint32_t rank);

  // The ranks that compare with each other, with this one.
  [[nodiscard]] std::size_t count() const { return std::max<std::size_t>(ranks_.size(), 1); }

  // Each save of the job begins with this, and then has `abstain` or `deal`. A further call does nothing.
  void begin(const CheckpointId& id);
  void abstain() { post({}, true); }
  // Which of the `candidates` to hash for this save, in the order of their keys.
  [[nodiscard]] std::vector<std::size_t> choose(const SlotLayout& layout,
                                                const std::vector<std::uint64_t>& keys,
                                                std::vector<std::size_t> candidates) const;
  struct Deal {
    bool had_all_ranks = false;
    std::vector<bool> is_divided;  // by array, or empty
    std::string divergence;        // a warning, if replicas that had agreed now differ
  };
  // Marks those of their chunks as borrowed that other ranks will hold. All of them must have their facts.
  Deal deal(const SlotLayout& layout, const std::vector<std::uint64_t>& keys,
            const std::vector<std::size_t>& chosen, ChunkTable& chunks);
  // How long the last `deal` waited for the other ranks.
  [[nodiscard]] double waited_s() const { return waited_s_; }

 private:
  using Seats = std::uint32_t;  // a bit for each
  using List = std::vector<Seat::Entry>;

  // What the comparisons have shown of one array.
  struct Track {
    std::uint32_t period = 1;  // it is compared at each save whose number is a multiple of this
    Seats holders = 0;         // that had the same bytes last time
    Hash digest{};
    bool is_trusted = false;        // to agree for a reason, and not only since it has yet to be trained
    std::uint64_t quiet_until = 0;  // the save from which it may raise an alarm again
  };

  void post(const List& list, bool abstains);
  // By seat, with nothing for a rank that abstains. Empty if some rank has not posted in time.
  std::vector<std::optional<List>> collect();
  bool wait_for_all();
  // The digest on each seat that lists the array.
  using Digests = std::array<const Hash*, Seat::kMostSeats>;
  // Returns the odd seats, if that is news.
  Seats learn(Track& track, const Digests& digests, bool is_plain_case) const;
  void deal_array(Seats holders, std::span<ChunkRef> chunks, std::span<std::uint64_t> loads_bytes) const;
  [[nodiscard]] std::string explain(const std::string& name, Seats odd, Seats all, std::size_t others) const;

  Session& session_;
  std::optional<SharedMemory> board_;  // empty for a rank that is alone on its node
  std::vector<std::uint32_t> ranks_;   // by seat
  std::size_t seat_ = 0;
  CheckpointId id_;
  std::uint64_t saves_ = 0;
  bool has_posted_ = true;
  // After a wait in vain it abstains for some saves, and for twice as many each time.
  std::uint64_t abstains_until_ = 0;
  std::uint64_t last_pause_ = 0;
  double waited_s_ = 0;
  std::unordered_map<std::uint64_t, Track> tracks_;  // by key
};

}  // namespace ckptd
