#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "common/state/dtype.hpp"

namespace ckptd {

// How two tensors of one dtype and shape differ, summed up piece by piece.
struct Difference {
  std::uint64_t changed = 0;
  double largest = 0;
  double squares = 0;
  std::array<std::uint64_t, 2> nans{};
  std::array<std::uint64_t, 2> infinities{};

  // An element has changed when its bits have. The sizes of differences leave out what is not finite.
  void add(DType dtype, const std::array<std::span<const std::byte>, 2>& sides);
};

}  // namespace ckptd
