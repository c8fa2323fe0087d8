#pragma once

// The part of a commit record that says which rank holds which box of each tensor.

#include <map>
#include <string>
#include <unordered_map>

#include "ckptd/shards.hpp"
#include "common/state/description.hpp"

namespace ckptd {

class LayoutBuilder {
 public:
  // Throws CorruptCheckpoint.
  void add(std::uint32_t rank, const Description& description);
  // As JSON. Tensors that are split alike share one list of boxes, which keeps it small.
  Value finish();

 private:
  struct Entry {
    std::string path;
    DType dtype;
    Shape full_shape;
    std::vector<std::int64_t> boxes;  // of each: rank, number of dimensions, offset, shape
  };

  DeviceMesh mesh_;
  std::vector<Entry> entries_;
  std::unordered_map<std::string, std::size_t> by_path_;
};

// Sets `mesh` and `tensors`. Throws CorruptCheckpoint.
void read_layout(const Value& layout, DistributedCheckpoint& checkpoint);

}  // namespace ckptd
