#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ckptd/export.h"

namespace ckptd {

// The numbers are part of the file format and of the C ABI.
enum class DType : std::uint8_t {
  boolean = 0,
  uint8 = 1,
  int8 = 2,
  uint16 = 3,
  int16 = 4,
  uint32 = 5,
  int32 = 6,
  uint64 = 7,
  int64 = 8,
  float16 = 9,
  bfloat16 = 10,
  float32 = 11,
  float64 = 12,
  complex32 = 13,
  complex64 = 14,
  complex128 = 15,
  float8_e4m3fn = 16,
  float8_e4m3fnuz = 17,
  float8_e5m2 = 18,
  float8_e5m2fnuz = 19,
  float8_e8m0fnu = 20,
  float4_e2m1fn_x2 = 21,  // two values in each one-byte element
};

CKPTD_API std::string_view dtype_name(DType dtype);
CKPTD_API std::size_t dtype_size(DType dtype);

enum class Memory : std::uint8_t { host, cuda };

using Shape = std::vector<std::int64_t>;

// A view of typed memory. Copies of a Tensor share that memory.
struct CKPTD_API Tensor {
  DType dtype = DType::float32;
  Shape shape;
  Shape strides;  // in bytes; empty means row-major
  void* data = nullptr;
  Memory memory = Memory::host;  // where `data` points
  std::string device = "cpu";    // recorded for the restore, such as "cuda:1"
  bool requires_grad = false;
  bool writable = true;         // when false, a restore replaces the tensor instead of filling it
  std::shared_ptr<void> owner;  // keeps `data` alive; null for borrowed memory
  Shape full_shape;             // these two are empty unless it is a `shard` of a larger tensor
  Shape offset;
  // For CUDA memory: the stream whose work writes and reads it, with cudaStreamLegacy for the default one.
  // Null stands for all of the device's streams, which does not suit NCCL or the capture of a graph.
  void* stream = nullptr;

  // Borrows row-major host memory.
  static Tensor view(void* data, DType dtype, Shape shape);
  // Owns new, zeroed, row-major host memory.
  static Tensor zeros(DType dtype, Shape shape);

  [[nodiscard]] std::size_t size_bytes() const;

  // Throws unless this is row-major host memory whose elements are the size of T.
  template <class T>
  [[nodiscard]] std::span<T> elements() const {
    return {static_cast<T*>(data), checked_count(sizeof(T))};
  }

 private:
  [[nodiscard]] std::size_t checked_count(std::size_t element_bytes) const;
};

}  // namespace ckptd
