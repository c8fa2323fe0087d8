#pragma once

#include <functional>
#include <vector>

#include "common/state/boxes.hpp"
#include "libclient/restore/filler.hpp"
#include "libclient/restore/merge.hpp"
#include "store/format/shares.hpp"

namespace ckptd {

// Some or all parts of one checkpoint, read as one state whatever their layout.
class Assembly {
 public:
  Assembly(Disk& disk, std::vector<Part> parts, const Viewer& viewer);
  // With every rank's part. By default as a single process sees it: each tensor whole.
  // Throws CorruptCheckpoint, or says which parts are on other nodes.
  static Assembly open(Disk& disk, const Record& record, const Viewer& viewer = {});
  static Assembly open(Disk& disk, const StoredParts& stored, const Viewer& viewer, const RankSet& ranks);

  Merged merged;

  [[nodiscard]] const std::vector<Part>& parts() const { return parts_; }
  // The first array that holds a box of it, with its name and dtype.
  [[nodiscard]] const Array& array_of(std::size_t whole) const;
  // Equal for two tensors only if their bits are. It reads nothing.
  [[nodiscard]] Hash digest(std::size_t whole) const;
  [[nodiscard]] bool has_nonfinite(std::size_t whole) const;

  // Throws StateMismatch, naming the tensor, when no rank saved some of the box, or ranks saved different
  // values for it. It reads only where boxes overlap.
  void check(std::size_t whole, const Box& box) const;

  // Each fill's `array` is an index into `wholes`, and its target is the whole tensor or a `shard` of it that
  // has passed `check`. It reads only the chunks that overlap. Throws DamagedPack.
  void read(const std::vector<Fill>& fills, const std::function<void()>& poll = {},
            unsigned copy_threads = 0) const;

 private:
  [[nodiscard]] const Array& array_of(const Whole::Holder& holder) const;
  void read_part(std::size_t part, const std::vector<Fill>& fills, const std::function<void()>& poll,
                 unsigned copy_threads) const;
  [[nodiscard]] bool agree(const Whole::Holder& a, const Whole::Holder& b, const Box& box) const;

  Disk* disk_;
  std::vector<Part> parts_;
  mutable std::vector<std::vector<Hash>> digests_;  // by part, once they are needed
};

}  // namespace ckptd
