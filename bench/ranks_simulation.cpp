// Commits and restores one checkpoint of many simulated ranks, one rank at a time, with the store's own code
// on a real directory. It prints the processor time of each part as JSON, for bench/ranks.py.

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <deque>
#include <thread>

#include "common/state/boxes.hpp"
#include "common/state/json.hpp"
#include "common/state/tree_codec.hpp"
#include "libclient/peers/copier.hpp"
#include "libclient/peers/inventory.hpp"
#include "libclient/restore/restore.hpp"
#include "libclient/session/slot_loan.hpp"
#include "store/commit/joint.hpp"
#include "store/format/files.hpp"
#include "store/format/run_file.hpp"
#include "tests/support/dense_chunks.hpp"
#include "tests/support/mail.hpp"

namespace ckptd {
namespace {

constexpr std::int64_t kTensors = 200;  // sharded by rows; a tenth as many more are replicated
constexpr std::int64_t kRowsPerRank = 2;
constexpr std::int64_t kColumns = 4;
constexpr std::uint32_t kRanksPerNode = 8;
constexpr int kRepeats = 100;

// Leaves out the waits for the disk, which the ranks of a real job spend side by side.
double seconds_of(const std::function<void()>& work) {
  const std::clock_t start = std::clock();
  work();
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

double best_of_three(const std::function<void()>& work) {
  return std::min({seconds_of(work), seconds_of(work), seconds_of(work)});
}

Value state_of(std::int64_t rows, const Range& own, bool filled) {
  Dict state;
  for (std::int64_t i = 0; i < kTensors + kTensors / 10; ++i) {
    const bool sharded = i < kTensors;
    const Tensor local = Tensor::zeros(DType::int64, {sharded ? own.size : 1, kColumns});
    std::int64_t next = (i << 32) + (sharded ? own.offset * kColumns : 0);
    for (std::int64_t& element : local.elements<std::int64_t>()) element = filled ? next++ : 0;
    state.emplace_back(cat("layers.", i, ".weight"),
                       sharded ? shard(local, {rows, kColumns}, {own.offset, 0}) : local);
  }
  return state;
}

struct Rank {
  Rank(const std::shared_ptr<Disk>& disk, std::uint32_t rank, std::uint32_t size) {
    const Value state = state_of(size * kRowsPerRank, {rank * kRowsPerRank, kRowsPerRank}, true);
    FlatTree flat = flatten(state);
    data.resize(place_arrays(flat, 0));
    for (std::size_t i = 0; i < flat.arrays.size(); ++i)
      std::memcpy(&data[flat.arrays[i].slot_offset], flat.sources[i]->data, flat.arrays[i].size_bytes());
    snapshot.emplace(SnapshotHeader{{1, 1}, 1, rank, size, 0, data.size()},
                     Description{flat.tree, flat.arrays, {}, "null"}, data);
    commit.emplace(disk, snapshot->header());
  }

  std::vector<std::byte> data;
  std::optional<test::DenseChunks> snapshot;
  std::optional<JointCommit> commit;
};

// As the last rank of a job of `size`.
double restore(Disk& disk, std::int64_t rows, std::uint32_t size) {
  const Range own = even_split(rows, size, size - 1);
  const Value into = state_of(rows, own, false);
  const double seconds = best_of_three([&] {
    load_tree({disk, Group(), {size - 1, size}, warn_on_stderr}, &into, {});
  });
  const Value expected = state_of(rows, own, true);
  for (std::size_t i = 0; i < into.as_dict().size(); ++i) {
    if (!std::ranges::equal(into.as_dict()[i].second.as_tensor().elements<std::int64_t>(),
                            expected.as_dict()[i].second.as_tensor().elements<std::int64_t>())) {
      fail(ErrorCode::mismatch, "a tensor did not come back as it was saved");
    }
  }
  return seconds;
}

// What rank 0, which has the most to do, spends on `work`. All ranks do it once on threads. Then rank 0 does
// it again by itself, and gets the same messages without waiting.
double first_rank_s(std::uint32_t size, const std::function<void(const Conversation&)>& work) {
  const auto wait = [](const std::function<bool()>& is_over, std::uint32_t) {
    while (!is_over()) std::this_thread::sleep_for(std::chrono::milliseconds(20));
  };
  test::Mail mail(size);
  std::deque<Bytes> received;
  std::vector<std::jthread> threads;
  for (std::uint32_t rank = 0; rank < size; ++rank) {
    Transport transport = mail.of(rank);
    if (rank == 0) {
      transport.receive = [&, receive = transport.receive](auto from, int tag, std::span<std::byte> bytes) {
        return [&kept = received.emplace_back(), bytes, is_done = receive(from, tag, bytes)] {
          return is_done() && (kept.assign(bytes.begin(), bytes.end()), true);
        };
      };
    }
    threads.emplace_back([&, rank, transport] {
      Messenger messenger(rank, size, transport);
      work({messenger, wait});
    });
  }
  threads.clear();
  std::size_t next = 0;
  const auto is_done = [] { return true; };
  Messenger messenger(0, size,
                      {[&](auto...) { return is_done; },
                       [&](auto, int, std::span<std::byte> bytes) {
                         std::ranges::copy(received[next++ % received.size()], bytes.begin());
                         return is_done;
                       }});
  return best_of_three([&] {
           for (int i = 0; i < kRepeats; ++i) work({messenger, wait});
         }) /
         kRepeats;
}

void agree_on_step(const Conversation& conversation) {
  const Copier::Poll own{.held = {{1, 7}, {1, 8}, {1, 9}}, .passed = {1, 9}, .saves = 9};
  if (conversation.combine(Tag::rounds, own).held != own.held)
    fail(ErrorCode::mismatch, "the ranks disagree");
}

// Each node has three snapshots of its own ranks and of the node's before it. With a record, it has five such
// checkpoints on its own disk too.
void survey_nodes(const Conversation& conversation, const std::string& record) {
  const std::uint32_t rank = conversation.messenger().rank();
  const std::uint32_t size = conversation.messenger().size();
  Inventory own;
  for (const std::uint32_t first : {rank, (rank + size - kRanksPerNode) % size}) {
    RankSet ranks;
    for (std::uint32_t i = 0; i < kRanksPerNode; ++i) ranks.add(first + i);
    for (std::int64_t step = record.empty() ? 5 : 0; step < 8 && rank % kRanksPerNode == 0; ++step) {
      KnownStep known{.id = {1, step}, .job_size = size, .in_memory = step < 5 ? RankSet() : ranks};
      if (step < 5)
        std::tie(known.shares, known.record_rank, known.record) =
            std::tuple(std::vector{KnownShare{ranks, {rank / kRanksPerNode}}}, first, record);
      own.add(std::move(known));
    }
  }
  const Inventory all = conversation.combine(Tag::survey, std::move(own));
  if (!std::ranges::all_of(all.steps, [](const KnownStep& step) { return step.missing().empty(); }))
    fail(ErrorCode::mismatch, "a step seems to lack parts");
}

Value simulate(const std::string& directory, std::uint32_t size) {
  const auto disk = open_disk(directory);
  RunFile::read_or_create(*disk, "ranks", {}, 0);
  std::deque<Rank> ranks;
  for (std::uint32_t rank = 0; rank < size; ++rank) ranks.emplace_back(disk, rank, size);
  Pacer pacer;
  const double offers_s = seconds_of([&] {
    for (Rank& rank : ranks) rank.commit->offer(*rank.snapshot, pacer);
  });
  const double assign_s = best_of_three([&] { ranks[0].commit->assign(std::nullopt); });
  const double parts_s = seconds_of([&] {
    for (Rank& rank : ranks) rank.commit->deliver(*rank.snapshot, {Cause::demanded}, {}, pacer);
  });
  const double commit_s = best_of_three([&] { ranks[0].commit->commit(pacer); });
  const CheckpointId id = ranks[0].snapshot->header().id;
  const double resharded_s = restore(*disk, size * kRowsPerRank, size * 3 / 4);
  // With all the other manifests gone, a restore that read one would fail.
  for (std::uint32_t rank = 0; rank + 1 < size; ++rank) disk->remove(paths::manifest(id, rank));
  Record share = read_record(*disk, id).value();
  share.manifests.resize(kRanksPerNode);
  share.packs.clear();  // a node's record names only its own
  const auto survey_s = [size](const std::string& record) {
    return first_rank_s(size,
                        [&record](const Conversation& conversation) { survey_nodes(conversation, record); });
  };
  const double same_layout_s = restore(*disk, size * kRowsPerRank, size);
  return Dict{{"one rank's offer and part", (offers_s + parts_s) / size},
              {"assignment and commit", assign_s + commit_s},
              {"one rank's agreeing on a step", first_rank_s(size, agree_on_step)},
              {"one rank's restore, same layout", survey_s("") + same_layout_s},
              {"one rank's restore, same layout, own disks", survey_s(share.serialize()) + same_layout_s},
              {"one rank's restore, resharded", resharded_s},
              {"record_bytes", disk->size_of(paths::record(id)).value_or(0)}};
}

}  // namespace
}  // namespace ckptd

int main(int count, char** arguments) {
  if (count != 3) {
    std::fputs("usage: ckptd_ranks_simulation EMPTY_DIRECTORY RANKS\n", stderr);
    return 2;
  }
  std::puts(ckptd::to_json(ckptd::simulate(arguments[1], std::stoul(arguments[2]))).c_str());
}
