#pragma once

// What a user may choose about an export or an import. docs/exchange.md explains each.

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace ckptd::exchange {

inline constexpr const char* kSafetensors = "safetensors";
inline constexpr const char* kHuggingFace = "huggingface";
inline constexpr const char* kPeft = "peft";
inline constexpr const char* kFerrotorch = "ferrotorch";

inline constexpr std::uint32_t kMostRanks = 65536;

struct ExportOptions {
  std::string output;
  std::string format;  // empty: by the output's name and the other options
  std::vector<std::string> keys;
  std::string config_file;
  std::string found_config_file;  // a model's, for when neither the user nor the output folder has one
  std::string dtype;              // empty: as saved
  std::string adapter;
  std::optional<std::uint32_t> average;
  std::optional<std::uint64_t> max_shard_bytes;
  std::optional<std::uint32_t> ranks;
  std::optional<std::uint32_t> shard_dim;
  std::optional<std::uint32_t> from_rank;
  bool untie = false;
  bool overwrite = false;
};

struct ImportOptions {
  std::int64_t step = 0;
  std::optional<std::string> under;
  std::vector<std::string> ties;  // each is NEW=OLD
};

// Runs often, on one thread at a time, and may throw to cancel.
using OnProgress = std::function<void(std::uint64_t done_bytes, std::uint64_t total_bytes)>;

}  // namespace ckptd::exchange
