#include "tests/simulation/model.hpp"

#include <algorithm>
#include <random>

#include "libclient/restore/restore.hpp"
#include "store/format/history.hpp"
#include "store/history/verify.hpp"

namespace ckptd::test {
namespace {

constexpr std::int64_t kOwnElements = 100;

Tensor numbers(std::int64_t count, std::uint32_t seed, std::uint32_t drift) {
  Tensor tensor = Tensor::zeros(DType::uint32, {count});
  std::minstd_rand random(seed + 1);
  for (std::uint32_t& word : tensor.elements<std::uint32_t>()) word = random() + drift;
  return tensor;
}

// Shards may be of different boxes, and must then agree where they overlap.
bool is_same(const Tensor& restored, const Tensor& saved) {
  const auto start = [](const Tensor& tensor) { return tensor.offset.empty() ? 0 : tensor.offset[0]; };
  const auto found = restored.elements<std::uint32_t>();
  const auto expected = saved.elements<std::uint32_t>();
  for (std::int64_t i = 0; i < std::ssize(expected); ++i) {
    const std::int64_t at = start(saved) + i - start(restored);
    if (at >= 0 && at < std::ssize(found) && found[at] != expected[i]) return false;
  }
  return true;
}

}  // namespace

std::int64_t Model::offer(std::int64_t step, std::uint32_t world_size, bool is_whole) {
  if (is_whole) whole_offers_[serial_ + 1] = {step, world_size};
  return ++serial_;
}

// In memory, its chunks are dealt among ranks and shared between snapshots. On disk they are referred to,
// coded as differences, borrowed, and stored raw. No two snapshots are alike.
Value Model::state_of(std::int64_t serial, std::uint32_t rank, std::uint32_t world_size) const {
  const auto mark = static_cast<std::uint32_t>(serial);
  const Tensor own = numbers(kOwnElements, 2 + mark * 8 + rank, 0);
  return Dict{
      {"frozen", replicated(numbers(300, 0, 0))},
      {"drifting", replicated(numbers(1100, 1, mark))},
      {"steady", numbers(1024, 1 + mark / 6 * 1000, 0)},
      {"own", is_data_parallel ? own : shard(own, {kOwnElements * world_size}, {kOwnElements * rank})},
      {"serial", serial}};
}

void Model::on_acknowledged(const CheckpointId& id, bool is_regular) {
  bool& regular = acknowledged_[id];
  regular = regular || is_regular;
}

std::int64_t Model::check_state(const Restored& restored, std::uint32_t rank,
                                std::uint32_t world_size) const {
  const std::int64_t serial = restored.state.at("serial").as_int();
  const auto offer = whole_offers_.find(serial);
  if (offer == whole_offers_.end())
    violated("step ", restored.step, " came back, and not every rank saved it");
  const auto [step, saved_size] = offer->second;
  // A rank gets its own box, or in a job of another size the whole tensor.
  const Tensor& own = restored.state.at("own").as_tensor();
  const bool has_its_box = own.shape == Shape{kOwnElements} && own.offset == Shape{kOwnElements * rank};
  const bool has_all_boxes = own.shape == Shape{kOwnElements * saved_size};
  bool is_right =
      restored.step == step &&
      (is_data_parallel || (saved_size == world_size && saved_size > 1 ? has_its_box : has_all_boxes));
  for (std::uint32_t saver = 0; saver < saved_size; ++saver) {
    // Of a value that differs, it gets its own, or in a job of another size rank 0's.
    if (is_data_parallel && saver != (saved_size == world_size ? rank : 0)) continue;
    const Value saved = state_of(serial, saver, saved_size);
    for (const char* name : {"frozen", "drifting", "steady", "own"}) {
      const Tensor& tensor = restored.state.at(name).as_tensor();
      is_right = is_right && (&tensor == &own || tensor.shape == saved.at(name).as_tensor().shape) &&
                 is_same(tensor, saved.at(name).as_tensor());
    }
  }
  if (!is_right) violated("step ", restored.step, " came back wrong on rank ", rank);
  return serial;
}

void Model::check_restore(const std::vector<std::optional<Restored>>& ranks) const {
  std::set<std::int64_t> serials;
  for (std::uint32_t rank = 0; rank < ranks.size(); ++rank)
    serials.insert(ranks[rank] ? check_state(*ranks[rank], rank, ranks.size()) : 0);
  if (serials.size() > 1) violated("the ranks restored different states");
  if (acknowledged_.empty()) return;
  const CheckpointId& newest = acknowledged_.rbegin()->first;
  if (!ranks[0] || CheckpointId{ranks[0]->info.attempt, ranks[0]->step, UINT32_MAX} < newest)
    violated(newest.name(), " was acknowledged, and the next job did not resume from it");
}

void Model::check(Disk& disk) const {
  const Verdict verdict = verify_run(disk);
  if (!verdict.other_faults.empty()) violated(verdict.other_faults[0]);
  for (const auto& [id, damage] : verdict.damaged)
    violated(id.name(), " is damaged: ", *damage.faults.begin());

  const History history = History::read(disk);
  for (const auto& [id, entry] : history.entries) {
    const auto world_size = static_cast<std::uint32_t>(entry.record.manifests.size());
    for (std::uint32_t rank = 0; rank < world_size; ++rank) {
      const Group alone;
      const RestoreContext context{disk, alone, {rank, world_size, true}, warn_on_stderr};
      check_state(load_tree(context, nullptr, {.step = entry.record.info(disk.root(), {})}), rank,
                  world_size);
    }
  }
  for (const auto& [id, regular] : acknowledged_) {
    if (history.entries.contains(id)) continue;
    const auto newer = history.entries.upper_bound(id);
    const auto newer_regular = std::count_if(newer, history.entries.end(),
                                             [](const auto& item) { return !item.second.temporary(); });
    const bool may_go = !regular || pruned_.contains(id) ||
                        std::cmp_greater_equal(newer_regular, kKeepLast) ||
                        (!pruned_.empty() && id < *pruned_.rbegin());
    if (newer == history.entries.end() || !may_go) violated(id.name(), " was acknowledged, and is lost");
  }
}

void Model::check_last_save_is_newest(Disk& disk) const {
  const Group alone;
  if (!newest_record(disk) ||
      load_tree({disk, alone, {}, warn_on_stderr}, nullptr, {}).state.at("serial").as_int() != serial_)
    violated("the last save did not work");
}

}  // namespace ckptd::test
