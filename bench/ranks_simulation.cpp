// Commits and restores one checkpoint of many simulated ranks, one rank at a time, with the store's own code
// on a real directory. It prints the processor time of each part as JSON, for bench/ranks.py.

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <deque>

#include "common/state/boxes.hpp"
#include "common/state/json.hpp"
#include "common/state/tree_codec.hpp"
#include "libclient/restore/restore.hpp"
#include "libclient/session/slot_loan.hpp"
#include "store/commit/joint.hpp"
#include "store/format/files.hpp"
#include "store/format/run_file.hpp"
#include "tests/support/dense_chunks.hpp"

namespace ckptd {
namespace {

constexpr std::int64_t kTensors = 200;  // sharded by rows; a tenth as many more are replicated
constexpr std::int64_t kRowsPerRank = 2;
constexpr std::int64_t kColumns = 4;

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
  return Dict{{"one rank's offer and part", (offers_s + parts_s) / size},
              {"assignment and commit", assign_s + commit_s},
              {"one rank's restore, same layout", restore(*disk, size * kRowsPerRank, size)},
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
