#include "exchange/converter.hpp"

#include <algorithm>

#include "common/state/dtype.hpp"
#include "common/state/floats.hpp"

namespace ckptd::exchange {
namespace {

// So many fit into a Batch in any dtype.
constexpr std::size_t kMostNumbers = Batch::kBytes / sizeof(double);

std::size_t numbers_in(const Conversion& conversion, const Box& box) {
  const DTypeTraits& traits = traits_of(conversion.dtype);
  return box.volume() * (traits.size_bytes / traits.lane_bytes);
}

}  // namespace

DType real_dtype(DType dtype) {
  if (dtype == DType::complex32) return DType::float16;
  if (dtype == DType::complex64) return DType::float32;
  return dtype == DType::complex128 ? DType::float64 : dtype;
}

// The buffers are left uninitialised, so that an export that converts nothing does not touch them.
Converter::Converter(std::span<const Assembly> states)
    : states_(states),
      unchanged_(states.back()),
      inputs_(states.back()),
      sums_(new double[kMostNumbers]),
      results_(new std::byte[Batch::kBytes]) {}

std::uint64_t Converter::slab_bytes(const Conversion& conversion) {
  if (conversion.keeps_bits()) return Batch::kBytes / 2;
  return kMostNumbers * traits_of(conversion.newest().dtype).lane_bytes;
}

bool Converter::has_room(const Conversion& conversion, const Box& box) const {
  if (conversion.keeps_bits()) return unchanged_.has_room(box.volume() * dtype_size(conversion.dtype));
  return pieces_.size() < Batch::kMostBoxes && used_numbers_ + numbers_in(conversion, box) <= kMostNumbers;
}

std::span<const std::byte> Converter::add(const Conversion& conversion, const Box& box) {
  if (conversion.keeps_bits()) return unchanged_.add(conversion.newest(), box);
  const std::span sums(sums_.get() + used_numbers_, numbers_in(conversion, box));
  const std::span result(results_.get() + result_bytes_, box.volume() * dtype_size(conversion.dtype));
  std::ranges::fill(sums, -0.0);  // which, unlike 0.0, changes no number that is added to it
  pieces_.push_back({&conversion, box, sums, result.data()});
  used_numbers_ += round_up(sums.size(), Batch::kAlignment / sizeof(double));
  result_bytes_ += result.size();
  return result;
}

void Converter::read(const std::function<void()>& poll) {
  unchanged_.read(poll);
  for (std::size_t state = 0; state < states_.size(); ++state) add_state(state, poll);
  for (const auto& [conversion, box, sums, result] : pieces_)
    overflows_ += store_means(sums, conversion->versions.size(), real_dtype(conversion->dtype), result);
  pieces_.clear();
  used_numbers_ = result_bytes_ = 0;
}

void Converter::add_state(std::size_t state, const std::function<void()>& poll) {
  const std::size_t age = states_.size() - state;
  std::vector<std::pair<const Piece*, const std::byte*>> inputs;
  inputs_.use(states_[state]);
  for (const Piece& piece : pieces_) {
    const auto& versions = piece.conversion->versions;
    if (age > versions.size()) continue;
    inputs.emplace_back(&piece, inputs_.add(versions[versions.size() - age], piece.box).data());
  }
  inputs_.read(poll);
  for (const auto& [piece, bytes] : inputs)
    add_floats(real_dtype(piece->conversion->newest().dtype), bytes, piece->sums);
}

}  // namespace ckptd::exchange
