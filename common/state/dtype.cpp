#include "common/state/dtype.hpp"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "common/os/fail.hpp"

namespace ckptd {
namespace {

constexpr std::uint64_t kHalf = 0x7c00;
constexpr std::uint64_t kSingle = 0x7f800000;
constexpr std::uint64_t kDouble = 0x7ff0000000000000;

constexpr std::array<DTypeTraits, kDTypeCount> kTraits{{
    {"bool", 1, 1, false, 0, 0},
    {"uint8", 1, 1, false, 0, 0},
    {"int8", 1, 1, true, 0, 0},
    {"uint16", 2, 2, false, 0, 0},
    {"int16", 2, 2, true, 0, 0},
    {"uint32", 4, 4, false, 0, 0},
    {"int32", 4, 4, true, 0, 0},
    {"uint64", 8, 8, false, 0, 0},
    {"int64", 8, 8, true, 0, 0},
    {"float16", 2, 2, true, kHalf, kHalf},
    {"bfloat16", 2, 2, true, 0x7f80, 0x7f80},
    {"float32", 4, 4, true, kSingle, kSingle},
    {"float64", 8, 8, true, kDouble, kDouble},
    {"complex32", 4, 2, true, kHalf, kHalf},
    {"complex64", 8, 4, true, kSingle, kSingle},
    {"complex128", 16, 8, true, kDouble, kDouble},
    {"float8_e4m3fn", 1, 1, true, 0x7f, 0x7f},
    {"float8_e4m3fnuz", 1, 1, true, 0xff, 0x80},
    {"float8_e5m2", 1, 1, true, 0x7c, 0x7c},
    {"float8_e5m2fnuz", 1, 1, true, 0xff, 0x80},
    {"float8_e8m0fnu", 1, 1, false, 0xff, 0xff},
    {"float4_e2m1fn_x2", 1, 1, false, 0, 0},
}};

struct SmallFloat {
  int exponent_bits;
  int mantissa_bits;
  int bias;
  bool has_infinity;
};

double small_float(std::uint64_t bits, const DTypeTraits& traits, SmallFloat format) {
  const double sign = (bits >> (format.exponent_bits + format.mantissa_bits)) != 0 ? -1 : 1;
  const auto mantissa = static_cast<int>(bits & ((1U << format.mantissa_bits) - 1));
  const auto exponent = static_cast<int>((bits >> format.mantissa_bits) & ((1U << format.exponent_bits) - 1));
  if ((bits & traits.nonfinite_mask) == traits.nonfinite_pattern) {
    return format.has_infinity && mantissa == 0 ? sign * HUGE_VAL : std::nan("");
  }
  if (exponent == 0) return sign * std::ldexp(mantissa, 1 - format.bias - format.mantissa_bits);
  return sign *
         std::ldexp(mantissa + (1 << format.mantissa_bits), exponent - format.bias - format.mantissa_bits);
}

}  // namespace

const DTypeTraits& traits_of(DType dtype) {
  const auto index = static_cast<std::size_t>(dtype);
  if (index >= kDTypeCount) fail(ErrorCode::invalid_argument, "there is no dtype number ", index);
  return kTraits[index];
}

std::string_view dtype_name(DType dtype) { return traits_of(dtype).name; }
std::size_t dtype_size(DType dtype) { return traits_of(dtype).size_bytes; }

DType dtype_named(std::string_view name) {
  for (std::size_t i = 0; i < kDTypeCount; ++i) {
    if (dtype_name(static_cast<DType>(i)) == name) return static_cast<DType>(i);
  }
  fail(ErrorCode::invalid_argument, "there is no dtype ", in_quotes(name));
}

double lane_value(DType dtype, const std::byte* lane) {
  const DTypeTraits& traits = traits_of(dtype);
  std::uint64_t bits = 0;
  std::memcpy(&bits, lane, traits.lane_bytes);
  switch (dtype) {
    case DType::float64:
    case DType::complex128:
      return std::bit_cast<double>(bits);
    case DType::float32:
    case DType::complex64:
      return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
    case DType::bfloat16:
      return std::bit_cast<float>(static_cast<std::uint32_t>(bits << 16));
    case DType::float16:
    case DType::complex32:
      return small_float(bits, traits, {5, 10, 15, true});
    case DType::float8_e4m3fn:
      return small_float(bits, traits, {4, 3, 7, false});
    case DType::float8_e4m3fnuz:
      return small_float(bits, traits, {4, 3, 8, false});
    case DType::float8_e5m2:
      return small_float(bits, traits, {5, 2, 15, true});
    case DType::float8_e5m2fnuz:
      return small_float(bits, traits, {5, 2, 16, false});
    case DType::float8_e8m0fnu:
      return bits == 0xff ? std::nan("") : std::ldexp(1.0, static_cast<int>(bits) - 127);
    default: {
      if (!traits.is_signed) return static_cast<double>(bits);
      const int unused_bits = 64 - 8 * traits.lane_bytes;
      return static_cast<double>(static_cast<std::int64_t>(bits << unused_bits) >> unused_bits);
    }
  }
}

}  // namespace ckptd
