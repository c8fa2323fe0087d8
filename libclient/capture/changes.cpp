#include "libclient/capture/changes.hpp"

#include <algorithm>
#include <unordered_map>

#include "store/format/hash.hpp"

namespace ckptd {
namespace {

constexpr int kFirstDoubt = 4;
constexpr int kLongestDoubt = 32;

std::uint64_t sample_of(std::span<const std::byte> chunk) {
  constexpr std::size_t kSampleBytes = 256;
  return HashBits()(hash_of(chunk.first(std::min(chunk.size(), kSampleBytes))));
}

std::size_t chunks_in(std::uint64_t size_bytes) { return round_up(size_bytes, kChunkBytes) / kChunkBytes; }

}  // namespace

// Arrays mostly come in the same order as last time, and then need no index.
class Changes::Finder {
 public:
  explicit Finder(const std::vector<Track>& tracks) : tracks_(tracks) {}

  const Track* find(std::uint64_t key, std::uint64_t size_bytes) {
    if (next_ == tracks_.size() || tracks_[next_].key != key) {
      for (; indexed_ < tracks_.size(); ++indexed_) index_.emplace(tracks_[indexed_].key, indexed_);
      const auto found = index_.find(key);
      if (found == index_.end()) return nullptr;
      next_ = found->second;
    }
    const Track& track = tracks_[next_++];
    return track.size_bytes == size_bytes ? &track : nullptr;
  }

 private:
  const std::vector<Track>& tracks_;
  std::size_t next_ = 0;
  std::size_t indexed_ = 0;
  std::unordered_map<std::uint64_t, std::size_t> index_;
};

std::vector<std::optional<Changes::Earlier>> Changes::match(const SlotLayout& layout,
                                                            const std::vector<std::uint64_t>& keys) const {
  const auto& arrays = layout.description.arrays;
  std::vector<std::optional<Earlier>> matches(arrays.size());
  Finder finder(tracks_);
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    if (const Track* track = follows(arrays[i]) ? finder.find(keys[i], arrays[i].size_bytes()) : nullptr)
      matches[i] = {track->first_chunk, track->is_steady};
  }
  return matches;
}

ChunkFacts Changes::facts_of(std::size_t chunk, DType dtype) {
  ChunkRef& ref = last_.refs[chunk];
  const auto known = ref.facts();
  const ChunkFacts facts = known ? *known : examine(dtype, last_.bytes_of(chunk));
  ref.set_facts(facts);
  return facts;
}

void Changes::on_captured(const std::vector<Array>& arrays, const std::vector<std::uint64_t>& keys,
                          const ChunkTable& chunks) {
  std::vector<Track> tracks;
  std::vector<std::uint64_t> samples(chunks.refs.size());
  Finder finder(tracks_);
  std::size_t first_chunk = 0;
  for (std::size_t i = 0; i < arrays.size(); first_chunk += chunks_in(arrays[i++].size_bytes())) {
    if (!follows(arrays[i])) continue;
    Track& track = tracks.emplace_back(Track{keys[i], arrays[i].size_bytes(), first_chunk});
    for (std::size_t chunk = first_chunk; chunk < first_chunk + chunks_in(track.size_bytes); ++chunk) {
      if (!chunks.refs[chunk].is_borrowed()) samples[chunk] = sample_of(chunks.bytes_of(chunk));
    }
    if (const Track* before = finder.find(track.key, track.size_bytes))
      judge(track, *before, chunks, samples);
  }
  tracks_ = std::move(tracks);
  samples_ = std::move(samples);
  last_ = chunks;
}

void Changes::judge(Track& track, const Track& before, const ChunkTable& chunks,
                    const std::vector<std::uint64_t>& samples) const {
  std::uint64_t seems_same_bytes = 0;
  std::uint64_t same_bytes = 0;
  bool was_compared = true;
  for (std::size_t i = 0; i < chunks_in(track.size_bytes); ++i) {
    const ChunkRef& now = chunks.refs[track.first_chunk + i];
    const ChunkRef& earlier = last_.refs[before.first_chunk + i];
    was_compared = was_compared && now.facts() && earlier.facts();
    if (now.hash == earlier.hash) same_bytes += now.size_bytes;
    if (!now.is_borrowed() && samples[track.first_chunk + i] == samples_[before.first_chunk + i])
      seems_same_bytes += now.size_bytes;
  }
  const bool seems_steady = 2 * seems_same_bytes >= track.size_bytes;
  track.is_steady = was_compared ? 2 * same_bytes >= track.size_bytes : seems_steady && before.pause == 0;
  track.last_pause = was_compared && track.is_steady ? 0 : before.last_pause;
  track.pause = static_cast<std::uint8_t>(std::max(before.pause - 1, 0));
  if (was_compared && before.is_steady && seems_steady && !track.is_steady)
    track.pause = track.last_pause =
        static_cast<std::uint8_t>(std::clamp(2 * before.last_pause, kFirstDoubt, kLongestDoubt));
}

void Changes::adopt(const Snapshot& snapshot) {
  const auto& arrays = snapshot.description.arrays;
  std::vector<std::uint64_t> keys(arrays.size());
  std::ranges::transform(arrays, keys.begin(), key_of);
  on_captured(arrays, keys, snapshot.chunks);
  // It was hashed for a reason.
  for (Track& track : tracks_) track.is_steady = last_.refs[track.first_chunk].facts().has_value();
}

}  // namespace ckptd
