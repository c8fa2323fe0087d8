#pragma once

// What a snapshot holds besides tensor bytes. The slot and the manifest carry the same encoding.

#include <cstdint>
#include <string>
#include <vector>

#include "ckptd/info.hpp"
#include "common/os/limits.hpp"
#include "common/os/wire.hpp"
#include "common/state/checkpoint_id.hpp"
#include "common/state/strides.hpp"

namespace ckptd {

// The bytes of one tensor, or of one long bytes value. Tied tensors share an array.
struct Array {
  std::string name;  // the first path that leads to it; keys can make two arrays share a name
  DType dtype = DType::uint8;
  Shape shape;
  DimOrder order;
  std::uint64_t slot_offset = 0;
  Shape full_shape;  // these two are empty unless it is a box of a larger tensor
  Shape offset;
  CKPTD_FIELDS(name, dtype, shape, order, slot_offset, full_shape, offset)

  [[nodiscard]] std::uint64_t size_bytes() const { return checked_size_bytes(dtype, shape); }
};

struct Description {
  std::string tree;  // see tree_codec.hpp
  std::vector<Array> arrays;
  Metrics metrics;
  std::string metadata;  // JSON
  struct Mesh {
    std::vector<std::string> axis_names;
    std::vector<std::int64_t> axis_sizes;
    CKPTD_FIELDS(axis_names, axis_sizes)
  } mesh;  // it has no axes when there is none
  CKPTD_FIELDS(tree, arrays, metrics, metadata, mesh)

  // Throws CorruptCheckpoint unless every array is well formed and lies within `data_bytes`.
  void validate(std::uint64_t data_bytes) const;
  [[nodiscard]] std::uint64_t raw_bytes() const;
};

// Whose snapshot it is. Plain data, since it also lives in shared memory.
struct SnapshotHeader {
  CheckpointId id;
  std::uint64_t nonce = 0;  // of the attempt
  std::uint32_t rank = 0;
  std::uint32_t world_size = 1;
  double time = 0;
  std::uint64_t data_bytes = 0;
  CKPTD_FIELDS(id, nonce, rank, world_size, time, data_bytes)
  // Where each node has a directory of its own, the ranks that save there are the node's *share* of the job.
  // `rank` and `world_size` then count within the share, and these two within the job. Otherwise they are 0.
  std::uint32_t job_rank = 0;
  std::uint32_t job_size = 0;

  [[nodiscard]] bool is_of_share() const { return job_size != 0; }
  [[nodiscard]] std::uint32_t rank_in_job() const { return is_of_share() ? job_rank : rank; }
  [[nodiscard]] std::uint32_t size_of_job() const { return is_of_share() ? job_size : world_size; }
  // As it would be in a directory of the whole job.
  [[nodiscard]] SnapshotHeader in_job() const {
    return {id, nonce, rank_in_job(), size_of_job(), time, data_bytes};
  }
  [[nodiscard]] bool has_possible_ranks() const {
    return rank < world_size && world_size <= size_of_job() && rank_in_job() < size_of_job() &&
           size_of_job() <= limits::kRanks;
  }
};

// Throws unless each axis has a name and a size.
void check_mesh(const Description::Mesh& mesh);

// All of a step's metric names, as JSON spells them. A commit's message must hold them and the metadata.
inline constexpr std::size_t kMetricNameBytes = 128 * limits::kMetricValues;
// Throws unless the metrics are within the limits.
void check_metrics(const Metrics& metrics);
// The metric's value, or the mean of its values.
std::optional<double> metric_mean(const Metrics& metrics, std::string_view name);
bool loss_is_finite(const Metrics& metrics);

}  // namespace ckptd
