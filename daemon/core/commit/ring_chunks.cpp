#include "daemon/core/commit/ring_chunks.hpp"

#include <algorithm>

namespace ckptd {

std::span<const std::byte> PooledChunks::read(const ChunkPlace& place,
                                              std::vector<std::byte>& /*buffer*/) const {
  const auto bytes = table().bytes_of(place.index);
  // The trainer's hash spares reading a chunk that is stored already. But one stored under a wrong hash would
  // spoil every later checkpoint that shares it.
  if (const auto known = facts(place); known && hash_of(bytes) != known->hash) {
    // Other snapshots may share it.
    if (auto* segment = dynamic_cast<Segment*>(table().blocks[table().refs[place.index].block].get()))
      segment->condemn();
    throw SnapshotLost(cat("tensor ", in_quotes(description().arrays[place.array].name),
                           " was overwritten in shared memory"));
  }
  return bytes;
}

StreamedChunks::StreamedChunks(const Snapshot& snapshot, StreamWindow& window,
                               std::function<void(double)> sleep_s, double timeout_s)
    : RingChunks(snapshot), window_(window), sleep_s_(std::move(sleep_s)), timeout_s_(timeout_s) {
  const auto places = chunk_places(description().arrays);
  piece_starts_ = cut_into_pieces(places);
  offsets_.reserve(places.size());
  for (std::size_t piece = 0; piece + 1 < piece_starts_.size(); ++piece) {
    std::uint32_t offset = 0;
    for (std::size_t i = piece_starts_[piece]; i < piece_starts_[piece + 1]; offset += places[i++].size_bytes)
      offsets_.push_back(offset);
  }
}

std::span<const std::byte> StreamedChunks::read(const ChunkPlace& place,
                                                std::vector<std::byte>& buffer) const {
  const auto piece = static_cast<std::size_t>(std::ranges::upper_bound(piece_starts_, place.index) -
                                              piece_starts_.begin() - 1);
  if (offsets_[place.index] == 0) ask_ahead_of(piece);
  const std::size_t cell = cell_of(piece);
  const std::lock_guard lock(cell_mutexes_[cell]);
  wait_for(window_.cells[cell], ask_for(piece));
  const auto bytes = table().bytes_of(cell).subspan(offsets_[place.index], place.size_bytes);
  buffer.assign(bytes.begin(), bytes.end());
  return buffer;
}

std::uint64_t StreamedChunks::ask_for(std::size_t piece) const {
  std::atomic<std::uint64_t>& asked = window_.cells[cell_of(piece)].asked;
  const std::uint64_t last = asked;
  if (last != 0 && StreamWindow::piece_of(last) == piece) return last;
  return asked = StreamWindow::request_after(last, piece);
}

// Only half of the window, since slower threads may still want what the other half holds.
void StreamedChunks::ask_ahead_of(std::size_t piece) const {
  const std::size_t end = std::min(piece + 1 + table().refs.size() / 2, piece_starts_.size() - 1);
  for (std::size_t next = piece + 1; next < end; ++next) {
    if (const std::unique_lock lock(cell_mutexes_[cell_of(next)], std::try_to_lock); lock) ask_for(next);
  }
}

void StreamedChunks::wait_for(const StreamWindow::Cell& cell, std::uint64_t request) const {
  // It adds up its own pauses, so that the time for which this process was stopped does not count.
  for (double waited_s = 0; cell.filled != request;) {
    if (waited_s > timeout_s_) window_.is_closed = 1;
    if (window_.is_closed != 0) throw SnapshotLost("its trainer stopped sending it");
    const double pause_s = std::clamp(waited_s / 8, 1e-4, 0.05);
    sleep_s_(pause_s);
    waited_s += pause_s;
  }
}

}  // namespace ckptd
