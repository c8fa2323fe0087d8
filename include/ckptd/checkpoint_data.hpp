#pragma once

// A typed view of a state tree. Each map's keys are paths such as "model/fc.weight", so that a tree built
// here is the one that Python's modules and optimizers load, and the other way round.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ckptd/checkpointer.hpp"

namespace ckptd {

struct Graph {
  std::string format;
  Bytes bytes;
  std::vector<std::string> nodes;  // optional: one line for each, to list and to compare
  std::string path = "graph";
};

struct OptimizerState {
  std::string type;
  double learning_rate = 0;
  std::int64_t step_count = 0;
  std::map<std::string, Value> hyper_parameters;
  // For each parameter's index or name, its moments and the like.
  std::vector<std::pair<Value, std::map<std::string, Value>>> parameters;
  // The rate and hyper-parameters above are those of the first parameter group. These are the others.
  List further_groups;
};

struct GeneratorState {
  std::string type;
  std::uint64_t seed = 0;
  Bytes bytes;
};

struct CheckpointMetadata {
  std::int64_t step = 0;
  std::optional<double> loss;
  std::string model_description;
  std::map<std::string, std::string> user;
  // Set by a restore.
  double time = 0;
  std::string checksum;  // empty for a snapshot that is not durable yet
  std::uint32_t format_version = 0;
};

struct CKPTD_API CheckpointData {
  std::optional<Graph> graph;
  std::map<std::string, Tensor> tensors;
  std::map<std::string, OptimizerState> optimizers;
  std::map<std::string, GeneratorState> generators;
  std::map<std::string, Bytes> custom;
  CheckpointMetadata metadata;
  // Whatever else a tree holds, such as a scheduler's counters, or a list.
  std::map<std::string, Value> other;

  static CheckpointData from(const Restored& restored);
  [[nodiscard]] Value tree() const;
  Save save(Checkpointer& checkpointer, bool persist = false) const;
};

}  // namespace ckptd
