#include "common/state/simd.hpp"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "common/state/dtype.hpp"

// Highway compiles this file once for each instruction set: the compiler's own, AVX2 and AVX-512.
#ifdef __x86_64__
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SSE4 | (HWY_AVX3 - 1))
#else
#define HWY_COMPILE_ONLY_STATIC
#endif
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "common/state/simd.cpp"
#include <hwy/foreach_target.h>
// The order of these includes matters.
#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace ckptd::simd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Byte = std::uint8_t;

template <class T>
T load_lane(const Byte* from) {
  T lane;
  std::memcpy(&lane, from, sizeof lane);
  return lane;
}

template <class D>
auto load_lanes(D lanes, const Byte* from) {
  return hn::BitCast(lanes, hn::LoadU(hn::Repartition<Byte, D>(), from));
}

template <class D, class V>
void store_lanes(D /*lanes*/, V vector, Byte* to) {
  const hn::Repartition<Byte, D> bytes;
  hn::StoreU(hn::BitCast(bytes, vector), bytes, to);
}

// How many of `size` bytes whole vectors cover. The scalar target cannot view bytes as wider lanes.
inline std::size_t vector_part(std::size_t size) {
  return HWY_TARGET == HWY_SCALAR ? 0 : size - size % hn::Lanes(hn::ScalableTag<Byte>());
}

void stream_copy_impl(Byte* to, const Byte* from, std::size_t size) {
  constexpr std::size_t kLine = 64;
  const std::size_t head = std::min(size, (0 - reinterpret_cast<std::uintptr_t>(to)) % kLine);
  std::memcpy(to, from, head);
  std::size_t at = head;
#if HWY_TARGET != HWY_SCALAR
  const hn::CappedTag<Byte, kLine> bytes;
  for (; at + kLine <= size; at += kLine) {
    for (std::size_t i = at; i < at + kLine; i += hn::Lanes(bytes))
      hn::Stream(hn::LoadU(bytes, from + i), bytes, to + i);
  }
#endif
  std::memcpy(to + at, from + at, size - at);
}

template <class T>
bool any_matches(const Byte* data, std::size_t size, T mask, T pattern) {
  const std::size_t whole = vector_part(size);
#if HWY_TARGET != HWY_SCALAR
  const hn::ScalableTag<T> lanes;
  auto found = hn::FirstN(lanes, 0);
  for (std::size_t at = 0; at < whole; at += hn::Lanes(lanes) * sizeof(T)) {
    const auto masked = hn::And(load_lanes(lanes, data + at), hn::Set(lanes, mask));
    found = hn::Or(found, hn::Eq(masked, hn::Set(lanes, pattern)));
  }
  if (!hn::AllFalse(lanes, found)) return true;
#endif
  for (std::size_t at = whole; at < size; at += sizeof(T)) {
    if ((load_lane<T>(data + at) & mask) == pattern) return true;
  }
  return false;
}

bool any_matches_impl(std::size_t width, const Byte* data, std::size_t size, std::uint64_t mask,
                      std::uint64_t pattern) {
  if (width == 1) return any_matches<std::uint8_t>(data, size, mask, pattern);
  if (width == 2) return any_matches<std::uint16_t>(data, size, mask, pattern);
  if (width == 4) return any_matches<std::uint32_t>(data, size, mask, pattern);
  return any_matches<std::uint64_t>(data, size, mask, pattern);
}

void split_impl(std::size_t width, const Byte* data, std::size_t count, Byte* planes) {
  const hn::ScalableTag<Byte> bytes;
  const std::size_t whole = width == 2 || width == 4 ? vector_part(count) : 0;
  for (std::size_t i = 0; i < whole; i += hn::Lanes(bytes)) {
    hn::Vec<decltype(bytes)> a, b, c, d;
    if (width == 2) {
      hn::LoadInterleaved2(bytes, data + 2 * i, a, b);
    } else {
      hn::LoadInterleaved4(bytes, data + 4 * i, a, b, c, d);
      hn::StoreU(c, bytes, planes + 2 * count + i);
      hn::StoreU(d, bytes, planes + 3 * count + i);
    }
    hn::StoreU(a, bytes, planes + i);
    hn::StoreU(b, bytes, planes + count + i);
  }
  for (std::size_t p = 0; p < width; ++p) {
    for (std::size_t i = whole; i < count; ++i) planes[p * count + i] = data[i * width + p];
  }
}

void merge_impl(std::size_t width, const std::byte* const* planes, std::size_t count, Byte* out) {
  const hn::ScalableTag<Byte> bytes;
  const Byte* from[8] = {};
  for (std::size_t p = 0; p < width; ++p) from[p] = reinterpret_cast<const Byte*>(planes[p]);
  const std::size_t whole = width == 2 || width == 4 ? vector_part(count) : 0;
  for (std::size_t i = 0; i < whole; i += hn::Lanes(bytes)) {
    const auto a = hn::LoadU(bytes, from[0] + i);
    const auto b = hn::LoadU(bytes, from[1] + i);
    if (width == 2) {
      hn::StoreInterleaved2(a, b, bytes, out + 2 * i);
    } else {
      hn::StoreInterleaved4(a, b, hn::LoadU(bytes, from[2] + i), hn::LoadU(bytes, from[3] + i), bytes,
                            out + 4 * i);
    }
  }
  for (std::size_t p = 0; p < width; ++p) {
    for (std::size_t i = whole; i < count; ++i) out[i * width + p] = from[p][i];
  }
}

template <class T>
void difference(bool undo, const Byte* data, const Byte* base, std::size_t size, Byte* out) {
  constexpr int kSign = 8 * sizeof(T) - 1;
  const std::size_t whole = vector_part(size);
#if HWY_TARGET != HWY_SCALAR
  const hn::ScalableTag<T> lanes;
  const auto zero = hn::Zero(lanes);
  for (std::size_t at = 0; at < whole; at += hn::Lanes(lanes) * sizeof(T)) {
    const auto x = load_lanes(lanes, data + at);
    const auto y = load_lanes(lanes, base + at);
    if (undo) {
      const auto sign = hn::Sub(zero, hn::And(x, hn::Set(lanes, 1)));
      store_lanes(lanes, hn::Add(y, hn::Xor(hn::ShiftRight<1>(x), sign)), out + at);
    } else {
      const auto change = hn::Sub(x, y);
      store_lanes(lanes, hn::Xor(hn::Add(change, change), hn::Sub(zero, hn::ShiftRight<kSign>(change))),
                  out + at);
    }
  }
#endif
  for (std::size_t at = whole; at < size; at += sizeof(T)) {
    const T x = load_lane<T>(data + at);
    const T y = load_lane<T>(base + at);
    const auto change = static_cast<T>(x - y);
    const auto result =
        static_cast<T>(undo ? y + ((x >> 1) ^ (0 - (x & 1))) : (change << 1) ^ (0 - (change >> kSign)));
    std::memcpy(out + at, &result, sizeof result);
  }
}

void difference_impl(std::size_t width, bool undo, const Byte* data, const Byte* base, std::size_t size,
                     Byte* out) {
  if (width == 1) return difference<std::uint8_t>(undo, data, base, size, out);
  if (width == 2) return difference<std::uint16_t>(undo, data, base, size, out);
  if (width == 4) return difference<std::uint32_t>(undo, data, base, size, out);
  return difference<std::uint64_t>(undo, data, base, size, out);
}

}  // namespace ckptd::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ckptd::simd {
namespace {

// Highway's own dispatch is in its shared library, which needs a newer libgcc than old distributions have.
#define CKPTD_BEST(name) best_of(HWY_CHOOSE_AVX3(name), HWY_CHOOSE_AVX2(name), &HWY_STATIC_DISPATCH(name))

template <class Kernel>
Kernel best_of(std::type_identity_t<Kernel> avx512, std::type_identity_t<Kernel> avx2, Kernel baseline) {
  const Vectors widest = widest_vectors();
  if (widest >= Vectors::avx512 && avx512 != nullptr) return avx512;
  return widest >= Vectors::avx2 && avx2 != nullptr ? avx2 : baseline;
}

const std::uint8_t* raw(const std::byte* bytes) { return reinterpret_cast<const std::uint8_t*>(bytes); }
std::uint8_t* raw(std::byte* bytes) { return reinterpret_cast<std::uint8_t*>(bytes); }

}  // namespace

Vectors widest_vectors() {
#ifdef __x86_64__
  static const Vectors widest = [] {
    __builtin_cpu_init();
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("bmi2") || !__builtin_cpu_supports("fma"))
      return Vectors::baseline;
    const bool has_avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512cd") &&
                            __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return has_avx512 ? Vectors::avx512 : Vectors::avx2;
  }();
  return widest;
#else
  return Vectors::baseline;
#endif
}

void stream_copy(std::byte* to, const std::byte* from, std::size_t size) {
  CKPTD_BEST(stream_copy_impl)(raw(to), raw(from), size);
}

void stream_fence() { hwy::FlushStream(); }

bool has_nonfinite(DType dtype, std::span<const std::byte> data) {
  const DTypeTraits& traits = traits_of(dtype);
  return traits.nonfinite_mask != 0 &&
         CKPTD_BEST(any_matches_impl)(traits.lane_bytes, raw(data.data()), data.size(), traits.nonfinite_mask,
                                      traits.nonfinite_pattern);
}

void split_planes(std::size_t width, std::span<const std::byte> data, std::byte* planes) {
  CKPTD_BEST(split_impl)(width, raw(data.data()), data.size() / width, raw(planes));
}

void merge_planes(std::size_t width, const std::byte* const* planes, std::span<std::byte> out) {
  CKPTD_BEST(merge_impl)(width, planes, out.size() / width, raw(out.data()));
}

void subtract(std::size_t width, std::span<const std::byte> data, const std::byte* base, std::byte* out) {
  CKPTD_BEST(difference_impl)(width, false, raw(data.data()), raw(base), data.size(), raw(out));
}

void add(std::size_t width, std::span<std::byte> difference, const std::byte* base) {
  std::uint8_t* lanes = raw(difference.data());
  CKPTD_BEST(difference_impl)(width, true, lanes, raw(base), difference.size(), lanes);
}

}  // namespace ckptd::simd
#endif
