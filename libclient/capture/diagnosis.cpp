#include "libclient/capture/diagnosis.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <unordered_set>

#include "common/state/dtype.hpp"
#include "common/state/tree.hpp"
#include "libclient/peers/context.hpp"
#include "libclient/restore/lenders.hpp"
#include "libclient/session/copy.hpp"

namespace ckptd {
namespace {

// A larger state is sampled, so that the comparison takes a fraction of a second.
constexpr std::uint64_t kComparedBytes = 32 * kMiB;
// An optimizer's moments move far more than the weights, so each part of the state names its own few.
constexpr std::size_t kNamedInPart = 2;
constexpr std::size_t kNamedInAll = 6;
// Keeps a tensor that began at zero, such as a bias, from always coming first.
constexpr double kLeastSize = 1e-3;

struct Suspect {
  std::string name;
  double score = 0;
};

// The best few of each top-level key, in their order.
std::string name_some(const std::vector<Suspect>& suspects,
                      const std::function<std::string(double)>& detail) {
  std::map<std::string, std::size_t> in_part;
  std::vector<std::string> names;
  for (const auto& [name, score] : suspects) {
    if (names.size() < kNamedInAll && in_part[name.substr(0, name.find('/'))]++ < kNamedInPart)
      names.push_back(path_label(name) + detail(score));
  }
  return join(names, ", ");
}

std::string turned_nonfinite(std::span<const Snapshot> snapshots, unsigned threads) {
  const auto nonfinite_of = [threads](const Snapshot& snapshot) {
    return find_nonfinite(snapshot.description.arrays, snapshot.chunks, threads);
  };
  const auto in_last = nonfinite_of(snapshots.back());
  if (in_last.empty()) return {};
  std::unordered_set<std::string_view> before;
  for (const std::uint32_t index : nonfinite_of(snapshots[0]))
    before.insert(snapshots[0].description.arrays[index].name);
  for (const Snapshot& snapshot : snapshots.subspan(1)) {
    std::vector<Suspect> turned;
    for (const std::uint32_t index : &snapshot == &snapshots.back() ? in_last : nonfinite_of(snapshot)) {
      if (const std::string& name = snapshot.description.arrays[index].name; !before.contains(name))
        turned.push_back({name});
    }
    if (turned.empty()) continue;
    return cat("By step ", snapshot.header.id.step, ", ", turned.size(),
               turned.size() == 1 ? " tensor" : " tensors",
               " had turned non-finite: ", name_some(turned, [](double) { return ""; }));
  }
  return {};
}

std::string moved_most(const Snapshot& before, const Snapshot& after) {
  const std::vector<Array>& arrays = before.description.arrays;
  const auto is_alike = [](const Array& one, const Array& other) {
    return one.name == other.name && one.dtype == other.dtype && one.shape == other.shape;
  };
  if (!std::ranges::equal(arrays, after.description.arrays, is_alike)) return {};
  struct Sums {
    double count = 0, size = 0, change = 0;
  };
  std::vector<Sums> sums(arrays.size());
  const std::uint64_t stride =
      (before.description.raw_bytes() / kComparedBytes) | 1;  // odd, to meet every column
  for (const ChunkPlace& place : chunk_places(arrays)) {
    const DType dtype = arrays[place.array].dtype;
    const DTypeTraits& traits = traits_of(dtype);
    if (traits.nonfinite_mask == 0) continue;  // counters and indices
    const std::byte* old_bytes = before.chunks.bytes_of(place.index).data();
    const std::byte* new_bytes = after.chunks.bytes_of(place.index).data();
    for (std::size_t at = 0; at < place.size_bytes; at += stride * traits.lane_bytes) {
      const double old_value = lane_value(dtype, old_bytes + at);
      const double change = lane_value(dtype, new_bytes + at) - old_value;
      if (!std::isfinite(change)) continue;
      auto& [count, size, squares] = sums[place.array];
      count += 1;
      size += old_value * old_value;
      squares += change * change;
    }
  }
  std::vector<Suspect> moved;
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const auto& [count, size, change] = sums[i];
    const double score = std::sqrt(change / count) / (std::sqrt(size / count) + kLeastSize);
    if (score > 0) moved.push_back({arrays[i].name, score});
  }
  if (moved.empty()) return {};
  std::ranges::stable_sort(moved, std::greater(), &Suspect::score);
  return cat("From step ", before.header.id.step, " to ", after.header.id.step,
             ", these moved most: ", name_some(moved, [](double score) {
               return cat(" by ", format_roughly(score), " times its size");
             }));
}

}  // namespace

std::string diagnose(Session& session, std::int64_t step, const std::optional<CheckpointId>& parent,
                     unsigned threads) {
  std::vector<Snapshot> snapshots;
  std::vector<SlotView> read;
  for (const SlotView& view : session.snapshots()) {
    const auto header = view.slot->header(view.state.sequence);
    if (!header || view.state.streamed ||
        (header->id.attempt != session.attempt().number && header->id != parent))
      continue;
    // The daemon may retire an older slot at any time, and its absence costs only a hint.
    failure_in([&] {
      Snapshot snapshot = view.slot->snapshot(session.ring().segments);
      const auto lenders = resolve_borrowed(session, snapshot);
      if (!lenders) return;
      if (header->id.step <= step - 2) snapshots.clear();
      snapshots.push_back(std::move(snapshot));
      read.push_back(view);
      read.insert(read.end(), lenders->begin(), lenders->end());
    });
  }
  if (snapshots.size() < 2) return {};
  std::string found = turned_nonfinite(snapshots, threads);
  if (found.empty()) found = moved_most(snapshots.front(), snapshots.back());
  const auto is_intact = [](const SlotView& view) { return view.slot->state().holds(view.state.sequence); };
  return std::ranges::all_of(read, is_intact) ? found : "";
}

}  // namespace ckptd
