#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "ckptd/value.hpp"

namespace ckptd {

using Metric = std::variant<double, std::vector<double>>;
using Metrics = std::map<std::string, Metric, std::less<>>;

struct CheckpointInfo {
  std::int64_t step = 0;
  std::uint32_t attempt = 0;
  double time = 0;             // of the capture, in seconds since the Unix epoch
  std::filesystem::path path;  // empty for a snapshot that is not durable yet
  std::string reason;          // scheduled, demanded, closing, timed, health or emergency
  std::string detail;          // the reason in words
  Metrics metrics;
  Value metadata;
  std::uint64_t raw_bytes = 0;
  std::uint64_t written_bytes = 0;
  bool is_differential = false;
  std::vector<std::string> bases;  // names of the checkpoints that wrote the chunks which this one shares
  bool validated = false;          // read back before the commit
  bool temporary = false;
  bool pinned = false;
  bool healthy = true;
  std::string checksum;  // covers the tree and every tensor byte
};

}  // namespace ckptd
