#pragma once

// The two ways in which a writer gets a snapshot's bytes from a ring. The snapshot must outlive either.

#include <functional>
#include <mutex>
#include <vector>

#include "common/ipc/slot.hpp"
#include "store/chunks/chunk_source.hpp"

namespace ckptd {

class RingChunks : public ChunkSource {
 public:
  [[nodiscard]] const SnapshotHeader& header() const final { return snapshot_.header; }
  [[nodiscard]] const Description& description() const final { return snapshot_.description; }

 protected:
  explicit RingChunks(const Snapshot& snapshot) : snapshot_(snapshot) {}
  [[nodiscard]] const ChunkTable& table() const { return snapshot_.chunks; }

 private:
  const Snapshot& snapshot_;
};

// Straight from the pool.
class PooledChunks final : public RingChunks {
 public:
  explicit PooledChunks(const Snapshot& snapshot) : RingChunks(snapshot) {}

  std::span<const std::byte> read(const ChunkPlace& place, std::vector<std::byte>& buffer) const override;
  [[nodiscard]] std::optional<ChunkFacts> facts(const ChunkPlace& place) const override {
    return table().refs[place.index].facts();
  }
  [[nodiscard]] bool lacks(const ChunkPlace& place) const override {
    return table().refs[place.index].is_borrowed();
  }
};

// From the trainer, through a window (common/ipc/window.hpp).
class StreamedChunks final : public RingChunks {
 public:
  // It closes the window when the trainer has not answered for `timeout_s`.
  StreamedChunks(const Snapshot& snapshot, StreamWindow& window, std::function<void(double)> sleep_s,
                 double timeout_s);

  std::span<const std::byte> read(const ChunkPlace& place, std::vector<std::byte>& buffer) const override;

 private:
  // The caller holds the mutex of that piece's cell. Returns the request.
  std::uint64_t ask_for(std::size_t piece) const;
  void ask_ahead_of(std::size_t piece) const;
  void wait_for(const StreamWindow::Cell& cell, std::uint64_t request) const;
  [[nodiscard]] std::size_t cell_of(std::size_t piece) const { return piece % table().refs.size(); }

  StreamWindow& window_;
  const std::function<void(double)> sleep_s_;
  const double timeout_s_;
  std::vector<std::size_t> piece_starts_;
  std::vector<std::uint32_t> offsets_;  // of each chunk, in its piece
  mutable std::array<std::mutex, StreamWindow::kMostCells> cell_mutexes_;
};

}  // namespace ckptd
