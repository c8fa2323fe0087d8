#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ckptd/tensor.hpp"

namespace ckptd {

// The dimensions from the outermost to the innermost, as they are stored. Empty means row-major.
using DimOrder = std::vector<std::uint8_t>;

// Throws when the shape is negative, has too many dimensions or overflows.
std::uint64_t checked_size_bytes(DType dtype, std::span<const std::int64_t> shape);

// The order in which a tensor without gaps lies in memory, such as channels-last; row-major for any other.
DimOrder memory_order(const Tensor& tensor);

// Byte strides without gaps.
Shape dense_strides(DType dtype, const Shape& shape, const DimOrder& order);

// Whether two indices may reach the same memory, as in a broadcast.
bool overlaps_itself(const Tensor& tensor);

// Maps a tensor's stored bytes, which follow `order`, to its memory.
class Strided {
 public:
  Strided(const Tensor& tensor, const DimOrder& order);

  [[nodiscard]] bool contiguous() const { return outer_.empty(); }
  // The memory that it touches, as offsets from the tensor's `data`.
  [[nodiscard]] std::int64_t lowest() const;
  [[nodiscard]] std::int64_t extent() const;

  // The tensor's `data` is `origin` bytes after `base`.
  void gather(const std::byte* base, std::uint64_t offset, std::span<std::byte> out,
              std::int64_t origin = 0) const;
  void scatter(std::byte* base, std::uint64_t offset, std::span<const std::byte> in) const;

 private:
  struct Dimension {
    std::int64_t size;
    std::int64_t stride;
  };
  template <class Copy>
  void for_each_run(std::uint64_t offset, std::size_t size, Copy copy) const;

  std::uint64_t run_bytes_;       // the longest stretch that is contiguous in both
  std::vector<Dimension> outer_;  // innermost first
};

}  // namespace ckptd
