#pragma once

// States that are spread over ranks.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ckptd/value.hpp"

namespace ckptd {

// How ranks agree, as MPI_Iallreduce with MPI_MAX does. It starts to replace each of `values` by its maximum
// over all ranks, and returns a function that says, without waiting, whether that is done. Every rank makes
// the same calls in the same order, and two may be under way at once.
using AllReduceMax = std::function<std::function<bool()>(std::span<std::int64_t> values)>;

// How ranks on different nodes pass snapshots to each other, as MPI_Isend and MPI_Irecv do. Each starts one
// message, and returns a function that says, without waiting, whether its buffer is free again. Both sides
// give the same size, and messages from one rank under one tag keep their order. Threads of the library call
// all of these at once, so MPI needs MPI_THREAD_MULTIPLE and a communicator of its own. Tags are below 16.
struct Transport {
  std::function<std::function<bool()>(std::uint32_t rank, int tag, std::span<const std::byte> bytes)> send;
  // Without a rank, it takes a message from any.
  std::function<std::function<bool()>(std::optional<std::uint32_t> rank, int tag, std::span<std::byte> bytes)>
      receive;
};

// Marks `local` as the box at `offset` of a larger tensor. Throws when it does not lie within that.
CKPTD_API Tensor shard(Tensor local, Shape full_shape, Shape offset);

// Marks a value that belongs to this rank alone. A job of another size does not get it back.
CKPTD_API Value per_rank(Value value);

// Says that all ranks should hold this value alike. Large tensors are compared and dealt among a node's ranks
// without it; this adds the small ones. The mark is not stored.
CKPTD_API Value replicated(Value value);

struct Range {
  std::int64_t offset = 0;
  std::int64_t size = 0;
};
// Part `index` of an even split. The first `total % parts` get one more.
CKPTD_API Range even_split(std::int64_t total, std::int64_t parts, std::int64_t index);

struct DeviceMesh {
  std::vector<std::string> axis_names;
  std::vector<std::int64_t> axis_sizes;
};

struct ShardBox {
  std::uint32_t rank = 0;
  Shape offset;
  Shape shape;
};

struct TensorLayout {
  DType dtype = DType::float32;
  Shape full_shape;
  std::vector<ShardBox> boxes;  // a tensor that is not sharded has a whole box on each rank that held it
};

// How one checkpoint is spread over its ranks.
struct CKPTD_API DistributedCheckpoint {
  // Takes a checkpoint's directory, its metadata.json, or a run's directory for its newest checkpoint.
  // It reads no tensor data.
  static DistributedCheckpoint open(const std::filesystem::path& path);

  std::filesystem::path directory;
  std::int64_t step = 0;
  std::uint32_t num_ranks = 0;
  std::optional<DeviceMesh> mesh;
  std::map<std::string, TensorLayout> tensors;  // by path
};

}  // namespace ckptd
