#include "common/state/floats.hpp"

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "common/os/assert.hpp"

namespace ckptd {
namespace {

constexpr std::uint32_t kFloatInfinity = 0x7f800000;

// Drops the low bits, rounding to nearest and ties to even. A carry rightly goes into the exponent.
std::uint32_t round_off(std::uint32_t bits, int dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped;
}

// The bits of a float that rounds to 16 bits as the double does. The nearest float might lie on a tie where
// the double does not, so this one is cut off instead, and has its last bit set if anything was lost.
std::uint32_t round_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  const auto bits = std::bit_cast<std::uint32_t>(nearest);
  return (bits - (std::abs(nearest) > std::abs(value) ? 1 : 0)) | (nearest != value ? 1 : 0);
}

struct Float16 {
  using Stored = std::uint16_t;
  static constexpr std::uint32_t kRebias = (127U - 15) << 23;

  static double widen(Stored bits) {
    const std::uint32_t size = bits & 0x7fffU;
    const float value = size < 0x400     ? static_cast<float>(size) * 0x1p-24F
                        : size >= 0x7c00 ? std::bit_cast<float>(size << 13 | kFloatInfinity)
                                         : std::bit_cast<float>((size << 13) + kRebias);
    return std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) | (bits & 0x8000U) << 16);
  }
  static Stored narrow(double value) {
    const std::uint32_t bits = round_to_odd(value);
    const std::uint32_t sign = bits >> 16 & 0x8000;
    const std::uint32_t size = bits & 0x7fffffff;
    const auto number = std::bit_cast<float>(size);
    if (size > kFloatInfinity) return sign | 0x7e00;
    if (number >= 0x1p16F) return sign | 0x7c00;
    if (number < 0x1p-14F) return sign | std::lrint(number * 0x1p24F);
    return sign | round_off(size - kRebias, 13);
  }
};

struct BFloat16 {
  using Stored = std::uint16_t;

  static double widen(Stored bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }
  static Stored narrow(double value) {
    return std::isnan(value) ? 0x7fc0 : round_off(round_to_odd(value), 16);
  }
};

template <class Number>
struct NativeFloat {
  using Stored = Number;

  static double widen(Stored number) { return number; }
  static Stored narrow(double value) { return static_cast<Stored>(value); }
};

template <class Action>
auto with_float_format(DType dtype, Action action) {
  CKPTD_ASSERT(is_wide_float(dtype));
  if (dtype == DType::float16) return action(Float16{});
  if (dtype == DType::bfloat16) return action(BFloat16{});
  return dtype == DType::float32 ? action(NativeFloat<float>{}) : action(NativeFloat<double>{});
}

}  // namespace

bool is_wide_float(DType dtype) {
  return dtype == DType::float16 || dtype == DType::bfloat16 || dtype == DType::float32 ||
         dtype == DType::float64;
}

void add_floats(DType dtype, const std::byte* from, std::span<double> sums) {
  with_float_format(dtype, [&]<class Format>(Format) {
    for (double& sum : sums) {
      typename Format::Stored stored{};
      std::memcpy(&stored, from, sizeof stored);
      from += sizeof stored;
      sum += Format::widen(stored);
    }
  });
}

std::size_t store_means(std::span<const double> sums, std::size_t count, DType dtype, std::byte* to) {
  return with_float_format(dtype, [&]<class Format>(Format) {
    std::size_t overflows = 0;
    for (const double sum : sums) {
      const auto stored = Format::narrow(sum / static_cast<double>(count));
      std::memcpy(to, &stored, sizeof stored);
      to += sizeof stored;
      overflows += std::isinf(Format::widen(stored)) && std::isfinite(sum) ? 1 : 0;
    }
    return overflows;
  });
}

}  // namespace ckptd
