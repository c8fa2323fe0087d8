#include "libclient/follow/refiller.hpp"

#include <algorithm>
#include <atomic>

#include "common/state/simd.hpp"

namespace ckptd {

// The share of one rank's part in a fill.
class Refiller::PartFill {
 public:
  explicit PartFill(const Part& part) : part_(part), arrays_(part.manifest.description.arrays) {}

  // For a target that wants some or all of the tensor of which this array is a box.
  void add(std::size_t array, const Tensor& target, bool is_in_place) {
    const Box stored = box_of(arrays_[array]);
    Fill fill{array, target};
    if (stored != box_of(target)) {
      fill.window = intersect(stored, box_of(target));
      if (!fill.window) return;
      fill.target = view_of_box(target, *fill.window);
      std::ranges::transform(fill.window->offset, stored.offset, fill.window->offset.begin(), std::minus());
    }
    const auto [sole, is_first] = sole_fills_.try_emplace(array, fills_.size());
    if (!is_first || !is_in_place) sole->second.reset();
    fills_.push_back(std::move(fill));
  }

  std::vector<std::uint32_t> run(const PlacedChunks& before, PlacedChunks& after, bool scans,
                                 const std::function<void()>& poll) {
    if (fills_.empty()) return {};
    find_spots();
    find_held(before);
    // What is noted of the host is checked before it counts, so it may be noted before a read that can fail.
    note(after, [](const Spot& spot) { return spot.is_held || !spot.is_on_device(); });

    Filler filler(arrays_, fills_);
    std::vector<std::atomic<bool>> has_nonfinite(arrays_.size());
    const ReadOptions options{
        .wanted = [&](std::size_t chunk,
                      const ChunkPlace& place) { return !spots_[chunk].is_held && filler.wants(place); },
        .deliver =
            [&](const ChunkPlace& place, std::span<const std::byte> bytes) {
              using Known = ChunkRef::Known;
              const Known known = filler.deliver(place, bytes);
              if (scans && (known == Known::nothing ? simd::has_nonfinite(arrays_[place.array].dtype, bytes)
                                                    : known == Known::nonfinite))
                has_nonfinite[place.array] = true;
              if (Spot& spot = spots_[place.index]; spot.is_on_device())
                spot.start = hash_of(bytes.first(kStartBytes));
            },
        .poll = poll};
    part_.read ? part_.read(options) : read_chunks(*part_.disk, part_.manifest, options);
    filler.finish();
    note(after, [](const Spot& spot) { return spot.is_on_device(); });
    return indices_set_in(has_nonfinite);
  }

 private:
  static constexpr std::size_t kStartBytes = 256;

  // Where a chunk goes. It has no target unless all of the chunk goes to one place in the caller's tensors.
  struct Spot {
    const Tensor* target = nullptr;
    std::uint64_t offset = 0;
    bool is_held = false;
    Hash start{};

    [[nodiscard]] bool is_on_device() const { return target != nullptr && target->memory == Memory::cuda; }
    [[nodiscard]] const std::byte* address() const {
      return static_cast<const std::byte*>(target->data) + offset;
    }
  };

  [[nodiscard]] const Hash& hash_of_chunk(std::size_t chunk) const {
    return part_.manifest.chunks[chunk].piece.hash;
  }

  void find_spots() {
    places_ = chunk_places(arrays_);
    spots_.resize(places_.size());
    std::erase_if(places_, [this](const ChunkPlace& place) {
      const auto sole = place.size_bytes < kBlockBytes ? sole_fills_.end() : sole_fills_.find(place.array);
      if (sole == sole_fills_.end() || !sole->second) return true;
      const Fill& fill = fills_[*sole->second];
      const Array& array = arrays_[place.array];
      // A GPU's tensor with gaps is written in one piece.
      if (fill.target.memory == Memory::cuda && !Strided(fill.target, array.order).contiguous()) return true;
      std::uint64_t offset = place.offset;
      if (fill.window) {
        const Window window(array.dtype, array.shape, array.order, *fill.window);
        offset = window.bytes_before(place.offset);
        if (window.bytes_before(place.offset + place.size_bytes) - offset != place.size_bytes) return true;
      }
      spots_[place.index] = {&fill.target, offset};
      return false;
    });
  }

  void find_held(const PlacedChunks& before) {
    std::vector<ChunkPlace> on_host;
    std::vector<ChunkPlace> on_device;
    for (const ChunkPlace& place : places_) {
      Spot& spot = spots_[place.index];
      const auto placed = before.find(spot.address());
      if (placed == before.end() || placed->second.hash != hash_of_chunk(place.index)) continue;
      spot.start = placed->second.start;
      (spot.is_on_device() ? on_device : on_host).push_back(place);
    }
    for_each_in_parallel(on_host, {}, 0, [this](const ChunkPlace& place, unsigned) {
      spots_[place.index].is_held = hash_on_host(place) == hash_of_chunk(place.index);
    });
    if (!on_device.empty()) compare_starts(on_device);
  }

  [[nodiscard]] Hash hash_on_host(const ChunkPlace& place) const {
    const Spot& spot = spots_[place.index];
    const Strided strided(*spot.target, arrays_[place.array].order);
    if (strided.contiguous()) return hash_of({spot.address(), place.size_bytes});
    std::vector<std::byte> gathered(place.size_bytes);
    strided.gather(static_cast<const std::byte*>(spot.target->data), spot.offset, gathered);
    return hash_of(gathered);
  }

  void compare_starts(const std::vector<ChunkPlace>& places) {
    std::vector<std::array<std::byte, kStartBytes>> starts(places.size());
    cuda::Copies copies;
    for (std::size_t i = 0; i < places.size(); ++i) {
      const Spot& spot = spots_[places[i].index];
      copies.download(copies.follow(*spot.target), starts[i], spot.address());
    }
    copies.finish();
    for (std::size_t i = 0; i < places.size(); ++i) {
      Spot& spot = spots_[places[i].index];
      spot.is_held = hash_of(starts[i]) == spot.start;
    }
  }

  void note(PlacedChunks& placed, bool (*counts)(const Spot&)) const {
    for (const ChunkPlace& place : places_) {
      if (const Spot& spot = spots_[place.index]; counts(spot))
        placed[spot.address()] = {hash_of_chunk(place.index), spot.start};
    }
  }

  const Part& part_;
  const std::vector<Array>& arrays_;
  std::vector<Fill> fills_;
  // By array: its fill, if that is its only one and goes to a tensor of the caller's.
  std::unordered_map<std::size_t, std::optional<std::size_t>> sole_fills_;
  std::vector<ChunkPlace> places_;  // of the chunks whose spots have a target
  std::vector<Spot> spots_;         // by chunk
};

std::vector<std::vector<std::uint32_t>> Refiller::fill(const Assembly& assembly,
                                                       const std::vector<Fill>& fills, std::size_t in_place,
                                                       bool scans, const std::function<void()>& poll) {
  std::vector<PartFill> parts(assembly.parts().begin(), assembly.parts().end());
  for (std::size_t i = 0; i < fills.size(); ++i) {
    for (const auto& [part, array] : assembly.merged.wholes[fills[i].array].holders)
      parts[part].add(array, fills[i].target, i < in_place);
  }
  const PlacedChunks before = std::exchange(placed_, {});
  std::vector<std::vector<std::uint32_t>> nonfinite;
  nonfinite.reserve(parts.size());
  for (PartFill& part : parts) nonfinite.push_back(part.run(before, placed_, scans, poll));
  return nonfinite;
}

}  // namespace ckptd
