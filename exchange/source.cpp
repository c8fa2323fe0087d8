#include "exchange/source.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "common/os/limits.hpp"
#include "common/state/tree.hpp"

namespace ckptd::exchange {
namespace {

// The dimensions are listed as the checkpoint will store them, outermost first.
struct SlicedTensor {
  DType dtype;
  Shape shape;
  std::vector<Slice> slices;
};

Shape permuted(const Shape& values, const DimOrder& order) {
  Shape out = values;
  for (std::size_t i = 0; i < order.size(); ++i) out[i] = values[order[i]];
  return out;
}

// The order in which the slice's file is read from front to back.
DimOrder order_in_file(const Slice& slice) {
  DimOrder order(slice.strides.size());
  std::iota(order.begin(), order.end(), 0);
  DimOrder moving = order;
  std::erase_if(moving, [&](auto dim) { return slice.box.shape[dim] == 1 || slice.strides[dim] == 0; });
  DimOrder sorted = moving;
  std::stable_sort(sorted.begin(), sorted.end(),
                   [&](auto a, auto b) { return slice.strides[a] > slice.strides[b]; });
  if (sorted == moving) return {};
  for (std::size_t i = 0; i < moving.size(); ++i) order[moving[i]] = sorted[i];
  return order;
}

bool lies_within(const Slice& slice, DType dtype, std::uint64_t file_bytes) {
  std::uint64_t end = 0;
  bool overflow = __builtin_add_overflow(slice.at, dtype_size(dtype), &end);
  for (std::size_t dim = 0; dim < slice.strides.size(); ++dim) {
    std::uint64_t reach = 0;
    overflow = overflow || __builtin_mul_overflow(slice.box.shape[dim] - 1, slice.strides[dim], &reach) ||
               __builtin_add_overflow(end, reach, &end);
  }
  return !overflow && end <= file_bytes;
}

void check_cover(const std::string& what, const Shape& shape, const std::vector<Slice>& slices) {
  const Box whole{Shape(shape.size()), shape};
  if (whole.volume() == 0 || (slices.size() == 1 && slices[0].box == whole)) return;
  std::vector<Box> boxes;
  boxes.reserve(slices.size());
  for (const Slice& slice : slices) boxes.push_back(slice.box);
  if (const auto gap = find_gap(whole, boxes))
    fail(ErrorCode::corrupt, "no file holds ", gap->describe(), " of ", what);
  if (const auto pairs = overlapping_pairs(boxes); !pairs.empty()) {
    fail(ErrorCode::corrupt, "the parts ", boxes[pairs[0].first].describe(), " and ",
         boxes[pairs[0].second].describe(), " of ", what, " overlap");
  }
}

// Serves short reads from a buffer, since a view with gaps may ask for one element at a time.
class BufferedFile {
 public:
  explicit BufferedFile(const InputFile& file) : file_(file), fd_(file.open()) {}

  void read(std::uint64_t at, std::span<std::byte> out, bool more_follow) {
    constexpr std::size_t kBufferBytes = 32 * kKiB;
    if (at < at_ || at + out.size() > at_ + buffer_.size()) {
      if (!more_follow || out.size() >= kBufferBytes / 4) return file_.read(fd_, at, out);
      at_ = at;
      buffer_.resize(std::min<std::uint64_t>(kBufferBytes, file_.size_bytes() - at));
      file_.read(fd_, at, buffer_);
    }
    std::memcpy(out.data(), &buffer_[at - at_], out.size());
  }

 private:
  const InputFile& file_;
  Fd fd_;
  std::uint64_t at_ = 0;
  std::vector<std::byte> buffer_;
};

// Reads what the slice has of the tensor's bytes at `offset`.
void read_slice(const InputFile& file, const SlicedTensor& sliced, const Slice& slice, std::uint64_t offset,
                std::span<std::byte> out) {
  // They are one range of the slice's own row-major bytes.
  std::uint64_t done = offset;
  std::uint64_t end = offset + out.size();
  if (sliced.slices.size() > 1) {
    const Window window(sliced.dtype, sliced.shape, {}, slice.box);
    done = window.bytes_before(done);
    end = window.bytes_before(end);
  }
  if (done == end) return;

  // A run is contiguous both in the file and in the tensor.
  const Shape& sizes = slice.box.shape;
  const Shape strides = dense_strides(sliced.dtype, sliced.shape, {});
  auto run_bytes = static_cast<std::int64_t>(dtype_size(sliced.dtype));
  std::size_t outer = sizes.size();
  while (outer > 0 && (sizes[outer - 1] == 1 ||
                       (slice.strides[outer - 1] == run_bytes && strides[outer - 1] == run_bytes))) {
    run_bytes *= sizes[--outer];
  }
  const std::uint64_t corner =
      std::inner_product(strides.begin(), strides.end(), slice.box.offset.begin(), std::int64_t{0});

  BufferedFile reader(file);
  while (done < end) {
    const std::uint64_t within = done % run_bytes;
    std::uint64_t from = slice.at + within;
    std::uint64_t to = corner + within;
    std::uint64_t run = done / run_bytes;
    for (std::size_t dim = outer; dim-- > 0; run /= sizes[dim]) {
      from += run % sizes[dim] * slice.strides[dim];
      to += run % sizes[dim] * strides[dim];
    }
    const std::uint64_t count = std::min(run_bytes - within, end - done);
    done += count;
    reader.read(from, out.subspan(to - offset, count), done < end);
  }
}

}  // namespace

Tensor Source::add(const std::string& name, DType dtype, const Shape& shape, std::vector<Slice> slices) {
  const std::string what = "tensor " + path_label(name);
  checked_size_bytes(dtype, shape);
  for (Slice& slice : slices) {
    try {
      check_box(dtype, shape, slice.box.offset, slice.box.shape);
    } catch (const Error& error) {
      fail(ErrorCode::corrupt, "a part of ", what, " does not fit it: ", error.what());
    }
    if (slice.strides.empty()) slice.strides = dense_strides(dtype, slice.box.shape, {});
    const InputFile& file = files.at(slice.file);
    if (slice.strides.size() != shape.size() ||
        (slice.box.volume() > 0 && !lies_within(slice, dtype, file.size_bytes()))) {
      fail(ErrorCode::corrupt, what, " does not lie within ", in_quotes(file.path()));
    }
  }
  std::erase_if(slices, [](const Slice& slice) { return slice.box.volume() == 0; });
  check_cover(what, shape, slices);

  const DimOrder order = slices.empty() ? DimOrder{} : order_in_file(slices[0]);
  for (Slice& slice : slices) {
    slice.box = {permuted(slice.box.offset, order), permuted(slice.box.shape, order)};
    slice.strides = permuted(slice.strides, order);
  }
  const auto sliced =
      std::make_shared<SlicedTensor>(SlicedTensor{dtype, permuted(shape, order), std::move(slices)});
  // Tensors count as tied when their `data` is the same. Nothing reads through it.
  Tensor tensor = Tensor::view(sliced.get(), dtype, shape);
  if (!order.empty()) tensor.strides = dense_strides(dtype, shape, order);
  tensor.owner = sliced;
  return tensor;
}

void Source::read(const Tensor& tensor, std::uint64_t offset, std::span<std::byte> out) const {
  const auto& sliced = *static_cast<const SlicedTensor*>(tensor.owner.get());
  for (const Slice& slice : sliced.slices) read_slice(files[slice.file], sliced, slice, offset, out);
}

bool Source::have_same_bits(const Tensor& a, const Tensor& b) const {
  bool same = a.dtype == b.dtype && a.shape == b.shape && a.strides == b.strides;
  std::array<std::vector<std::byte>, 2> bytes;
  for (std::uint64_t offset = 0; same && offset < a.size_bytes(); offset += kMiB) {
    for (auto& side : bytes) side.resize(std::min<std::uint64_t>(kMiB, a.size_bytes() - offset));
    read(a, offset, bytes[0]);
    read(b, offset, bytes[1]);
    same = std::memcmp(bytes[0].data(), bytes[1].data(), bytes[0].size()) == 0;
  }
  return same;
}

}  // namespace ckptd::exchange
