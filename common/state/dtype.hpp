#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "ckptd/tensor.hpp"

namespace ckptd {

inline constexpr std::size_t kDTypeCount = 22;

struct DTypeTraits {
  std::string_view name;
  std::uint8_t size_bytes;
  std::uint8_t lane_bytes;  // of one number: half of a complex element
  bool is_signed;
  // A lane is NaN or infinite when (bits & mask) == pattern. The mask is 0 for types that have neither.
  std::uint64_t nonfinite_mask;
  std::uint64_t nonfinite_pattern;
};

// Throws for a number that names no dtype.
const DTypeTraits& traits_of(DType dtype);

// Throws for a name that no dtype has.
DType dtype_named(std::string_view name);

// The number held by one lane.
double lane_value(DType dtype, const std::byte* lane);

}  // namespace ckptd
