#pragma once

// The header of a safetensors file: its length in 8 bytes, then JSON. Row-major tensors follow without gaps.
// Faults are thrown without the file's name.

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "ckptd/tensor.hpp"

namespace ckptd::exchange {

// In the metadata, this and a tensor's name mark complex numbers that are stored as pairs of reals.
inline constexpr std::string_view kComplexMark = "ckptd.complex:";

struct StoredTensor {
  std::string name;
  DType dtype = DType::uint8;
  Shape shape;
  std::uint64_t at = 0;  // from the start of the file
};

struct Header {
  std::vector<StoredTensor> tensors;
  std::map<std::string, std::string> metadata;
};

// How many of a file's first bytes `header_size` looks at.
inline constexpr std::size_t kLeadBytes = 32;
std::uint64_t header_size(std::string_view lead, std::uint64_t file_bytes);

// `start` holds the file's first `header_size` bytes, or more. The tensors fill the rest of the file exactly.
Header parse_header(std::string_view start, std::uint64_t file_bytes);

// Also sets each tensor's `at`. The format has no complex32 and no complex128.
std::string encode_header(Header& header);

}  // namespace ckptd::exchange
