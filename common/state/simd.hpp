#pragma once

// Vector kernels. Each runs with the widest vectors that the processor has.
// A `width` is a lane's size: 1, 2, 4 or 8 bytes. Sizes are multiples of it; pointers need no alignment.

#include <cstddef>
#include <cstdint>
#include <span>

#include "ckptd/tensor.hpp"

namespace ckptd::simd {

// The baseline is what the compiler may assume: SSE2 on x86-64, and NEON on aarch64.
enum class Vectors : std::uint8_t { baseline, avx2, avx512 };
Vectors widest_vectors();

// Copies past the caches, which a snapshot would only flood. Call `stream_fence` before another thread reads.
void stream_copy(std::byte* to, const std::byte* from, std::size_t size);
void stream_fence();

bool has_nonfinite(DType dtype, std::span<const std::byte> data);

// Plane p, the byte p of every lane, goes to planes + p * (size / width).
void split_planes(std::size_t width, std::span<const std::byte> data, std::byte* planes);
// `planes` points to one plane for each byte of a lane.
void merge_planes(std::size_t width, const std::byte* const* planes, std::span<std::byte> out);

// out = zigzag(data - base), lane by lane on the bit patterns, so that small changes have zero high bytes.
void subtract(std::size_t width, std::span<const std::byte> data, const std::byte* base, std::byte* out);
// Undoes `subtract`, in place.
void add(std::size_t width, std::span<std::byte> difference, const std::byte* base);

}  // namespace ckptd::simd
