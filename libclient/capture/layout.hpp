#pragma once

#include <optional>
#include <string>

#include "ckptd/checkpointer.hpp"
#include "libclient/session/slot_loan.hpp"

namespace ckptd {

// Room for metrics that are not known yet.
inline constexpr std::uint64_t kLateMetricsBytes = kMetricNameBytes + 16 * limits::kMetricValues;

// A state that has been checked, and cut into chunks.
struct SlotLayout {
  FlatTree tree;  // only its sources and marks are left, and they last only as long as the call to `save`
  Description description;
  std::string encoded;  // the description
  std::uint64_t data_bytes =
      0;  // with each array at its `slot_offset`, as they lie in a slot that is lent out
  std::vector<ChunkPlace> places;
  std::vector<std::size_t> first_chunks;  // of each array, and then the number of chunks

  [[nodiscard]] std::span<const ChunkPlace> places_of(std::size_t array) const {
    return std::span(places).subspan(first_chunks[array], first_chunks[array + 1] - first_chunks[array]);
  }
  // What its slot must hold besides the chunks: the description, and a table of them or of a window.
  [[nodiscard]] std::uint64_t slot_bytes() const {
    return encoded.size() + std::max(places.size(), StreamWindow::kMostCells) * sizeof(ChunkRef);
  }
};

// With a `loan`, the tensors that it has lent stay where they are. Throws when the state cannot be stored.
SlotLayout lay_out(FlatTree tree, const SaveOptions& options, const std::optional<DeviceMesh>& mesh,
                   SlotLoan* loan);

// Names an array from one save to the next, and on all ranks that hold the same box of it.
std::uint64_t key_of(const Array& array);

// The GPU of its first tensor that lies on one.
std::optional<int> first_device(const FlatTree& tree);

}  // namespace ckptd
