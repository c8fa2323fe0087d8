#include "common/state/difference.hpp"

#include <cmath>
#include <cstring>

namespace ckptd {

void Difference::add(DType dtype, const std::array<std::span<const std::byte>, 2>& sides) {
  const DTypeTraits& traits = traits_of(dtype);
  for (std::size_t at = 0; at < sides[0].size(); at += traits.size_bytes) {
    changed += std::memcmp(&sides[0][at], &sides[1][at], traits.size_bytes) != 0 ? 1 : 0;
    double square = 0;
    for (std::size_t lane = at; lane < at + traits.size_bytes; lane += traits.lane_bytes) {
      const std::array values{lane_value(dtype, &sides[0][lane]), lane_value(dtype, &sides[1][lane])};
      for (std::size_t side = 0; side < 2; ++side) {
        nans[side] += std::isnan(values[side]) ? 1 : 0;
        infinities[side] += std::isinf(values[side]) ? 1 : 0;
      }
      if (std::isfinite(values[0]) && std::isfinite(values[1]))
        square += (values[1] - values[0]) * (values[1] - values[0]);
    }
    squares += square;
    if (square > largest * largest) largest = std::sqrt(square);
  }
}

}  // namespace ckptd
