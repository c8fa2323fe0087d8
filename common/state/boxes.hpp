#pragma once

// The geometry of tensors' boxes.

#include <functional>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "ckptd/tensor.hpp"
#include "common/state/strides.hpp"

namespace ckptd {

struct Box {
  Shape offset;
  Shape shape;

  auto operator<=>(const Box&) const = default;
  [[nodiscard]] std::uint64_t volume() const;
  [[nodiscard]] std::string describe() const;  // such as "[0:2, 4:8]"
};

// For a Tensor or an Array. One that is no shard is its own whole.
template <class T>
const Shape& full_shape_of(const T& tensor) {
  return tensor.full_shape.empty() ? tensor.shape : tensor.full_shape;
}
template <class T>
Box box_of(const T& tensor) {
  return {tensor.full_shape.empty() ? Shape(tensor.shape.size()) : tensor.offset, tensor.shape};
}

// Throws unless the box lies within the full shape. An empty box may lie anywhere.
void check_box(DType dtype, const Shape& full_shape, const Shape& offset, const Shape& shape);

// Empty when they share no element.
std::optional<Box> intersect(const Box& a, const Box& b);
// The pairs that share an element, by their indices.
std::vector<std::pair<std::size_t, std::size_t>> overlapping_pairs(std::span<const Box> boxes);
// Some part of `wanted` that none of the boxes covers.
std::optional<Box> find_gap(const Box& wanted, std::span<const Box> boxes);

// A view of the part of a tensor that lies in `box`, which is in the full tensor's coordinates.
Tensor view_of_box(const Tensor& tensor, const Box& box);

// Cuts a box into slabs of at most `max_bytes`, or one element. Their row-major bytes follow each other as
// the box's own do.
void for_each_slab(DType dtype, const Box& box, std::uint64_t max_bytes,
                   const std::function<void(const Box&)>& visit);

// A box of an array that is stored densely in `order`, and read a stretch at a time.
class Window {
 public:
  // `box` is in the array's own coordinates, and is not empty.
  Window(DType dtype, const Shape& shape, const DimOrder& order, const Box& box);

  // How many of the window's bytes lie before this offset in the array.
  [[nodiscard]] std::uint64_t bytes_before(std::uint64_t offset) const;
  // The window's bytes among those at `offset`: a part of `stretch`, or else gathered in `scratch`.
  std::span<const std::byte> cut(std::uint64_t offset, std::span<const std::byte> stretch,
                                 std::vector<std::byte>& scratch) const;

 private:
  struct Dimension {
    std::int64_t stride;  // in the array
    std::int64_t begin;
    std::int64_t size;
  };

  std::vector<Dimension> dimensions_;  // outermost first
  std::uint64_t size_bytes_;
  std::int64_t start_ = 0;
  Strided strided_;
};

}  // namespace ckptd
