#pragma once

// The part of the DLPack 1.x ABI through which PyTorch shows a tensor's memory in one call, with no
// allocation.

#include <cstdint>

namespace ckptd::dlpack {

inline constexpr const char* kCapsuleName = "dlpack_exchange_api";
inline constexpr std::int32_t kCpu = 1;

struct Tensor {
  char* data;
  std::int32_t device_type;
  std::int32_t device_index;
  std::int32_t dimensions;
  std::uint32_t dtype;
  const std::int64_t* shape;
  const std::int64_t* strides;  // in elements
  std::uint64_t byte_offset;
};

struct ExchangeApi {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const void* unused[4];
  int (*view)(void* python_object, Tensor* out);  // may be null; sets a Python error when it fails
};

}  // namespace ckptd::dlpack
