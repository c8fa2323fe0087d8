#pragma once

// Turns a state tree into its encoded structure and a table of arrays, and back.

#include <cstdint>
#include <string>
#include <vector>

#include "ckptd/value.hpp"
#include "common/state/description.hpp"

namespace ckptd {

// Longer bytes values become arrays, so that they are chunked and shared like tensors.
inline constexpr std::size_t kInlineBytes = 1024;

// What the nearest marked value around an array says of it.
enum class Mark : std::uint8_t { none, per_rank, replicated };

struct FlatTree {
  std::string tree;
  std::vector<Array> arrays;           // `slot_offset` is not set
  std::vector<const Tensor*> sources;  // one for each array; they point into the flattened Value or `blobs`
  std::vector<Mark> marks;             // the same
  std::vector<std::unique_ptr<Tensor>> blobs;
};

// Throws Error, naming the path, for a tree that breaks a limit.
FlatTree flatten(const Value& root);

// A decoded tensor has no data yet. Its `owner` points to one of these.
struct Placeholder {
  std::size_t array;
  bool is_bytes;  // stands for a long bytes value
};

// Throws CorruptCheckpoint. The description must have been validated.
Value decode_tree(const Description& description);
const Placeholder& placeholder_of(const Tensor& decoded);

// Equal for two keys exactly when their kinds, tags and contents are.
std::string key_identity(const Value& key);

// Hashes and compares tensors by the memory that they show, to find tied ones.
struct SameView {
  std::size_t operator()(const Tensor* tensor) const { return std::hash<void*>()(tensor->data); }
  bool operator()(const Tensor* a, const Tensor* b) const;
};

}  // namespace ckptd
