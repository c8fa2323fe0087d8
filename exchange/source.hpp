#pragma once

// A state whose tensors lie in other programs' files.

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "ckptd/value.hpp"
#include "common/state/boxes.hpp"
#include "exchange/input.hpp"

namespace ckptd::exchange {

// Where one box of a tensor lies.
struct Slice {
  std::size_t file = 0;
  std::uint64_t at = 0;
  Box box;
  Shape strides;  // in bytes; empty means row-major
};

class Source {
 public:
  std::string format;
  std::string origin;  // the path that the user gave
  std::vector<InputFile> files;
  Value tree;
  std::vector<std::string> notes;  // for the user

  // A tensor for `tree`, whose bytes only `read` can give. Its copies are tied to it.
  // Throws unless the slices lie within their files and cover the shape exactly once.
  Tensor add(const std::string& name, DType dtype, const Shape& shape, std::vector<Slice> slices);

  // Some bytes of a tensor that `add` made, in its order of dimensions. Threads may call it at once.
  void read(const Tensor& tensor, std::uint64_t offset, std::span<std::byte> out) const;
  [[nodiscard]] bool have_same_bits(const Tensor& a, const Tensor& b) const;
};

// A safetensors file, an index, a metadata.json, or a folder that holds one of them. It reads and checks
// every header.
Source discover_source(const std::string& path);

// What the Python package found in PyTorch's files; python/ckptd/_exchange_tree.py writes it.
Source described_source(std::string_view json);

}  // namespace ckptd::exchange
