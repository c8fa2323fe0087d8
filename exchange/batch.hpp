#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "common/os/limits.hpp"
#include "libclient/restore/assembly.hpp"

namespace ckptd::exchange {

// Sees each tensor whole. Values that are one rank's own are those of `rank`, or of the only one there is.
// Throws if a job of that many `ranks` has no such rank.
Viewer whole_viewer(std::optional<std::uint32_t> rank, std::uint32_t ranks);
Assembly open_whole(Disk& disk, const Record& record, std::optional<std::uint32_t> rank = {});

// Reads boxes of a checkpoint's tensors into one buffer of fixed size, many with each `Assembly::read`.
class Batch {
 public:
  static constexpr std::size_t kBytes = 32 * kMiB;
  static constexpr std::size_t kMostBoxes = 16384;
  static constexpr std::size_t kAlignment = 16;

  explicit Batch(const Assembly& assembly);

  // For the boxes that are added from now on. The batch must be empty.
  void use(const Assembly& assembly) { assembly_ = &assembly; }

  [[nodiscard]] bool has_room(std::uint64_t size_bytes) const;
  // `tensor` is a node of the merged tree. The box's row-major bytes are there from the next `read` until the
  // `read` after it.
  std::span<const std::byte> add(const Tensor& tensor, const Box& box);
  void read(const std::function<void()>& poll);

 private:
  const Assembly* assembly_;
  std::unique_ptr<std::byte[]> buffer_;
  std::size_t used_bytes_ = 0;
  std::vector<Fill> fills_;
};

}  // namespace ckptd::exchange
