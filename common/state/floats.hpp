#pragma once

// Arithmetic on runs of float16, bfloat16, float32 and float64 numbers, by way of doubles.

#include <cstddef>
#include <span>

#include "ckptd/tensor.hpp"

namespace ckptd {

// Whether it is one of those four. Narrower floats are quantized, and mean little without their scales.
bool is_wide_float(DType dtype);

// Adds one number of `from` to each of `sums`.
void add_floats(DType dtype, const std::byte* from, std::span<double> sums);

// Stores each sum divided by `count`, rounded to the nearest number of that dtype, with ties to even. Returns
// how many finite numbers became infinite.
std::size_t store_means(std::span<const double> sums, std::size_t count, DType dtype, std::byte* to);

}  // namespace ckptd
