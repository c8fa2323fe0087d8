#pragma once

#include <span>
#include <vector>

#include "exchange/batch.hpp"

namespace ckptd::exchange {

// The type of a tensor's real numbers, which differs from its dtype if that is complex.
DType real_dtype(DType dtype);

// What to make of one tensor.
struct Conversion {
  // Nodes of the merged trees: one for each state, oldest first, or only the newest state's.
  std::vector<Tensor> versions;
  DType dtype;

  [[nodiscard]] const Tensor& newest() const { return versions.back(); }
  [[nodiscard]] bool keeps_bits() const { return versions.size() == 1 && dtype == newest().dtype; }
};

// As a Batch, but it gives the mean of some states' tensors, in another dtype if asked. The states are read
// one after the other through the same buffers, so their number does not add to those.
class Converter {
 public:
  explicit Converter(std::span<const Assembly> states);

  // How many of the stored tensor's bytes one `add` may take.
  static std::uint64_t slab_bytes(const Conversion& conversion);
  [[nodiscard]] bool has_room(const Conversion& conversion, const Box& box) const;
  // The conversion must live until the next `read`.
  std::span<const std::byte> add(const Conversion& conversion, const Box& box);
  void read(const std::function<void()>& poll);

  // How many finite numbers have become infinite.
  [[nodiscard]] std::uint64_t overflows() const { return overflows_; }

 private:
  struct Piece {
    const Conversion* conversion;
    Box box;
    std::span<double> sums;
    std::byte* result;
  };

  void add_state(std::size_t state, const std::function<void()>& poll);

  std::span<const Assembly> states_;
  Batch unchanged_;
  Batch inputs_;
  std::unique_ptr<double[]> sums_;
  std::unique_ptr<std::byte[]> results_;
  std::size_t used_numbers_ = 0;
  std::size_t result_bytes_ = 0;
  std::vector<Piece> pieces_;
  std::uint64_t overflows_ = 0;
};

}  // namespace ckptd::exchange
