#pragma once

// The two ways to spread tensors over safetensors files: Hugging Face puts each tensor into one shard, and
// ferrotorch a slice of each into every rank's file. Faults are thrown without the file's name.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ckptd/tensor.hpp"

namespace ckptd::exchange {

inline constexpr const char* kSuffix = ".safetensors";
inline constexpr const char* kModelFile = "model.safetensors";
inline constexpr const char* kIndexFile = "model.safetensors.index.json";
inline constexpr const char* kConfigFile = "config.json";
inline constexpr const char* kSpecsFile = "metadata.json";

std::string shard_file(std::size_t index, std::size_t count);
std::string rank_file(std::size_t rank);
// Whether some export in that layout could have written a file of this name.
bool is_huggingface_file(std::string_view name);
bool is_ferrotorch_file(std::string_view name);

// Each tensor's name, and its file, which lies within the index's folder.
using WeightMap = std::vector<std::pair<std::string, std::string>>;
WeightMap parse_index(std::string_view bytes);
std::string encode_index(const WeightMap& weights, std::uint64_t total_bytes);

// `shard_sizes` has a size for each rank, and they add up to `full_shape[shard_dim]`.
struct TensorSpec {
  std::string name;
  Shape full_shape;
  std::size_t shard_dim = 0;
  Shape shard_sizes;
};
struct RankSpecs {
  std::size_t num_ranks = 0;
  std::vector<TensorSpec> tensors;
};
RankSpecs parse_specs(std::string_view bytes);
std::string encode_specs(const RankSpecs& specs);

}  // namespace ckptd::exchange
