#include "common/state/boxes.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include "ckptd/shards.hpp"
#include "common/os/fail.hpp"

namespace ckptd {
namespace {

// Adds the parts of `box` that lie outside `hole`, which lies within it.
void subtract(Box box, const Box& hole, std::vector<Box>& rest) {
  for (std::size_t d = 0; d < box.shape.size(); ++d) {
    const std::int64_t end = box.offset[d] + box.shape[d];
    const std::int64_t hole_end = hole.offset[d] + hole.shape[d];
    for (const auto& [from, to] : {std::pair(box.offset[d], hole.offset[d]), std::pair(hole_end, end)}) {
      if (from == to) continue;
      rest.push_back(box);
      rest.back().offset[d] = from;
      rest.back().shape[d] = to - from;
    }
    box.offset[d] = hole.offset[d];
    box.shape[d] = hole.shape[d];
  }
}

Tensor stored_view(DType dtype, const Shape& shape, const DimOrder& order, const Box& box) {
  Tensor view = Tensor::view(nullptr, dtype, box.shape);
  view.strides = dense_strides(dtype, shape, order);
  return view;
}

}  // namespace

std::uint64_t Box::volume() const {
  return std::accumulate(shape.begin(), shape.end(), std::uint64_t{1}, std::multiplies<std::uint64_t>());
}

std::string Box::describe() const {
  std::vector<std::string> ranges;
  ranges.reserve(shape.size());
  for (std::size_t d = 0; d < shape.size(); ++d) ranges.push_back(cat(offset[d], ':', offset[d] + shape[d]));
  return cat('[', join(ranges, ", "), ']');
}

void check_box(DType dtype, const Shape& full_shape, const Shape& offset, const Shape& shape) {
  checked_size_bytes(dtype, full_shape);
  const bool empty = checked_size_bytes(dtype, shape) == 0;
  bool fits = full_shape.size() == shape.size() && offset.size() == shape.size();
  for (std::size_t d = 0; fits && d < shape.size(); ++d)
    fits = offset[d] >= 0 && offset[d] <= (empty ? INT64_MAX / 2 : full_shape[d] - shape[d]);
  if (fits) return;
  fail(ErrorCode::invalid_argument, "a shard of shape ", format_shape(shape), " at ", format_shape(offset),
       " does not lie within the full shape ", format_shape(full_shape));
}

std::optional<Box> intersect(const Box& a, const Box& b) {
  Box common = a;
  for (std::size_t d = 0; d < a.shape.size(); ++d) {
    common.offset[d] = std::max(a.offset[d], b.offset[d]);
    common.shape[d] = std::min(a.offset[d] + a.shape[d], b.offset[d] + b.shape[d]) - common.offset[d];
    if (common.shape[d] <= 0) return std::nullopt;
  }
  return common;
}

std::vector<std::pair<std::size_t, std::size_t>> overlapping_pairs(std::span<const Box> boxes) {
  if (boxes.size() < 2) return {};
  // A sweep along the most finely cut dimension compares few boxes that do not touch.
  std::optional<std::size_t> axis;
  for (std::size_t d = 0, finest = 0; d < boxes[0].shape.size(); ++d) {
    std::set<std::int64_t> cuts;
    for (const Box& box : boxes) cuts.insert(box.offset[d]);
    if (cuts.size() <= finest) continue;
    finest = cuts.size();
    axis = d;
  }
  const auto begin = [&](std::size_t i) { return axis ? boxes[i].offset[*axis] : 0; };
  const auto end = [&](std::size_t i) { return begin(i) + (axis ? boxes[i].shape[*axis] : 1); };
  std::vector<std::size_t> order(boxes.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](auto a, auto b) { return begin(a) < begin(b); });
  std::vector<std::pair<std::size_t, std::size_t>> pairs;
  for (auto a = order.begin(); a != order.end(); ++a) {
    for (auto b = a + 1; b != order.end() && begin(*b) < end(*a); ++b) {
      if (intersect(boxes[*a], boxes[*b])) pairs.emplace_back(*a, *b);
    }
  }
  return pairs;
}

std::optional<Box> find_gap(const Box& wanted, std::span<const Box> boxes) {
  if (wanted.volume() == 0) return std::nullopt;
  std::vector<Box> uncovered{wanted};
  for (const Box& box : boxes) {
    for (Box& rest : std::exchange(uncovered, {})) {
      if (const auto hole = intersect(rest, box)) {
        subtract(std::move(rest), *hole, uncovered);
      } else {
        uncovered.push_back(std::move(rest));
      }
    }
  }
  return uncovered.empty() ? std::nullopt : std::optional(uncovered.front());
}

Tensor view_of_box(const Tensor& tensor, const Box& box) {
  const Box own = box_of(tensor);
  Tensor view = tensor;
  if (view.strides.empty()) view.strides = dense_strides(tensor.dtype, tensor.shape, {});
  for (std::size_t d = 0; d < box.shape.size() && box.volume() > 0; ++d)
    view.data = static_cast<std::byte*>(view.data) + (box.offset[d] - own.offset[d]) * view.strides[d];
  view.full_shape = full_shape_of(tensor);
  view.offset = box.offset;
  view.shape = box.shape;
  return view;
}

void for_each_slab(DType dtype, const Box& box, std::uint64_t max_bytes,
                   const std::function<void(const Box&)>& visit) {
  const std::uint64_t size_bytes = box.volume() * dtype_size(dtype);
  if (size_bytes == 0) return;
  const auto outer = std::find_if(box.shape.begin(), box.shape.end(), [](auto size) { return size > 1; });
  if (size_bytes <= max_bytes || outer == box.shape.end()) return visit(box);
  const auto d = static_cast<std::size_t>(outer - box.shape.begin());
  const std::uint64_t row_bytes = size_bytes / static_cast<std::uint64_t>(*outer);
  const auto rows = static_cast<std::int64_t>(std::max<std::uint64_t>(max_bytes / row_bytes, 1));
  for (std::int64_t done = 0; done < *outer; done += rows) {
    Box slab = box;
    slab.offset[d] += done;
    slab.shape[d] = std::min(rows, *outer - done);
    for_each_slab(dtype, slab, max_bytes, visit);
  }
}

Window::Window(DType dtype, const Shape& shape, const DimOrder& order, const Box& box)
    : size_bytes_(box.volume() * dtype_size(dtype)), strided_(stored_view(dtype, shape, order, box), order) {
  const Shape strides = dense_strides(dtype, shape, order);
  for (std::size_t i = 0; i < shape.size(); ++i) {
    const std::size_t d = order.empty() ? i : order[i];
    dimensions_.push_back({strides[d], box.offset[d], box.shape[d]});
    start_ += box.offset[d] * strides[d];
  }
}

std::uint64_t Window::bytes_before(std::uint64_t offset) const {
  auto rest = static_cast<std::int64_t>(offset);
  auto inner_bytes = static_cast<std::int64_t>(size_bytes_);
  std::int64_t before = 0;
  for (const auto& [stride, begin, size] : dimensions_) {
    inner_bytes /= size;
    const std::int64_t index = rest / stride - begin;
    before += std::clamp<std::int64_t>(index, 0, size) * inner_bytes;
    if (index < 0 || index >= size) return static_cast<std::uint64_t>(before);
    rest %= stride;
  }
  return static_cast<std::uint64_t>(before + rest);
}

std::span<const std::byte> Window::cut(std::uint64_t offset, std::span<const std::byte> stretch,
                                       std::vector<std::byte>& scratch) const {
  const std::uint64_t first = bytes_before(offset);
  const std::uint64_t size = bytes_before(offset + stretch.size()) - first;
  if (size == 0) return {};
  const std::int64_t origin = start_ - static_cast<std::int64_t>(offset);
  if (strided_.contiguous()) return stretch.subspan(origin + static_cast<std::int64_t>(first), size);
  scratch.resize(size);
  strided_.gather(stretch.data(), first, scratch, origin);
  return scratch;
}

Tensor shard(Tensor local, Shape full_shape, Shape offset) {
  check_box(local.dtype, full_shape, offset, local.shape);
  local.full_shape = std::move(full_shape);
  local.offset = std::move(offset);
  return local;
}

Value replicated(Value value) {
  value.set_replicated(true);
  return value;
}

Value per_rank(Value value) {
  value.set_per_rank(true);
  return value;
}

Range even_split(std::int64_t total, std::int64_t parts, std::int64_t index) {
  if (total < 0 || index < 0 || index >= parts)
    fail(ErrorCode::invalid_argument, "there is no part ", index, " of ", total, " split ", parts, " ways");
  return {index * (total / parts) + std::min(index, total % parts),
          total / parts + (index < total % parts ? 1 : 0)};
}

}  // namespace ckptd
