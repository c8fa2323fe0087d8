#include "common/state/strides.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "common/os/fail.hpp"
#include "common/os/limits.hpp"

namespace ckptd {
namespace {

// A memcpy of a constant size is one instruction, which matters when every run is one element.
void copy_run(std::byte* to, const std::byte* from, std::size_t size) {
  if (size == 4) {
    std::memcpy(to, from, 4);
  } else if (size == 2) {
    std::memcpy(to, from, 2);
  } else {
    std::memcpy(to, from, size);
  }
}

DimOrder by_falling_stride(const Tensor& tensor) {
  DimOrder order(tensor.shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](auto a, auto b) { return std::abs(tensor.strides[a]) > std::abs(tensor.strides[b]); });
  return order;
}

}  // namespace

std::uint64_t checked_size_bytes(DType dtype, std::span<const std::int64_t> shape) {
  if (shape.size() > limits::kDimensions) {
    fail(ErrorCode::invalid_argument, "a tensor has ", shape.size(), " dimensions; the limit is ",
         limits::kDimensions);
  }
  std::uint64_t bytes = dtype_size(dtype);
  bool empty = false;
  for (const std::int64_t size : shape) {
    empty = empty || size == 0;
    if (size < 0 || __builtin_mul_overflow(bytes, std::max<std::int64_t>(size, 1), &bytes) ||
        bytes > limits::kStateBytes) {
      fail(ErrorCode::invalid_argument, "the shape ", format_shape(shape),
           " is negative or over the limit of ", format_bytes(limits::kStateBytes));
    }
  }
  return empty ? 0 : bytes;
}

DimOrder memory_order(const Tensor& tensor) {
  if (Strided(tensor, {}).contiguous()) return {};
  DimOrder order = by_falling_stride(tensor);
  return Strided(tensor, order).contiguous() ? order : DimOrder{};
}

Shape dense_strides(DType dtype, const Shape& shape, const DimOrder& order) {
  Shape strides(shape.size());
  auto stride = static_cast<std::int64_t>(dtype_size(dtype));
  for (std::size_t i = shape.size(); i-- > 0;) {
    const std::size_t dim = order.empty() ? i : order[i];
    strides[dim] = stride;
    stride *= std::max<std::int64_t>(shape[dim], 1);
  }
  return strides;
}

bool overlaps_itself(const Tensor& tensor) {
  if (Strided(tensor, {}).contiguous()) return false;
  const DimOrder order = by_falling_stride(tensor);
  auto covered = static_cast<std::int64_t>(dtype_size(tensor.dtype));
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    if (tensor.shape[*dim] == 1) continue;
    const std::int64_t stride = std::abs(tensor.strides[*dim]);
    if (stride < covered) return true;
    covered += stride * (tensor.shape[*dim] - 1);
  }
  return false;
}

Strided::Strided(const Tensor& tensor, const DimOrder& order) : run_bytes_(tensor.size_bytes()) {
  if (!tensor.strides.empty() && tensor.strides.size() != tensor.shape.size()) {
    fail(ErrorCode::invalid_argument, "a tensor of shape ", format_shape(tensor.shape), " has ",
         tensor.strides.size(), " strides");
  }
  if (run_bytes_ == 0 || (tensor.strides.empty() && order.empty())) return;
  const Shape row_major = tensor.strides.empty() ? dense_strides(tensor.dtype, tensor.shape, {}) : Shape{};
  const Shape& strides = tensor.strides.empty() ? row_major : tensor.strides;
  run_bytes_ = dtype_size(tensor.dtype);
  for (std::size_t i = tensor.shape.size(); i-- > 0;) {
    const std::size_t dim = order.empty() ? i : order[i];
    if (tensor.shape[dim] == 1) continue;
    if (outer_.empty() && strides[dim] == static_cast<std::int64_t>(run_bytes_)) {
      run_bytes_ *= static_cast<std::uint64_t>(tensor.shape[dim]);
    } else {
      outer_.push_back({tensor.shape[dim], strides[dim]});
    }
  }
}

std::int64_t Strided::lowest() const {
  std::int64_t lowest = 0;
  for (const auto& [size, stride] : outer_) lowest += std::min<std::int64_t>(stride, 0) * (size - 1);
  return lowest;
}

std::int64_t Strided::extent() const {
  auto extent = static_cast<std::int64_t>(run_bytes_);
  for (const auto& [size, stride] : outer_) extent += std::abs(stride) * (size - 1);
  return extent;
}

// Calls copy(offset in memory, offset in the stored range, size) for each contiguous stretch.
template <class Copy>
void Strided::for_each_run(std::uint64_t offset, std::size_t size, Copy copy) const {
  if (size == 0) return;
  std::array<std::int64_t, limits::kDimensions> index{};
  std::int64_t position = 0;
  auto run = static_cast<std::int64_t>(offset / run_bytes_);
  for (std::size_t d = 0; d < outer_.size(); ++d) {
    index[d] = run % outer_[d].size;
    run /= outer_[d].size;
    position += index[d] * outer_[d].stride;
  }
  std::uint64_t skip = offset % run_bytes_;
  for (std::size_t done = 0; done < size; skip = 0) {
    const std::size_t length = std::min<std::uint64_t>(run_bytes_ - skip, size - done);
    copy(position + static_cast<std::int64_t>(skip), done, length);
    done += length;
    for (std::size_t d = 0; d < outer_.size(); ++d) {
      position += outer_[d].stride;
      if (++index[d] < outer_[d].size) break;
      position -= outer_[d].stride * outer_[d].size;
      index[d] = 0;
    }
  }
}

void Strided::gather(const std::byte* base, std::uint64_t offset, std::span<std::byte> out,
                     std::int64_t origin) const {
  for_each_run(offset, out.size(), [&](std::int64_t position, std::size_t done, std::size_t length) {
    copy_run(out.data() + done, base + (origin + position), length);
  });
}

void Strided::scatter(std::byte* base, std::uint64_t offset, std::span<const std::byte> in) const {
  for_each_run(offset, in.size(), [&](std::int64_t position, std::size_t done, std::size_t length) {
    copy_run(base + position, in.data() + done, length);
  });
}

}  // namespace ckptd
