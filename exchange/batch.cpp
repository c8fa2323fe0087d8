#include "exchange/batch.hpp"

#include "ckptd/shards.hpp"

namespace ckptd::exchange {

Viewer whole_viewer(std::optional<std::uint32_t> rank, std::uint32_t ranks) {
  if (rank && *rank >= ranks)
    fail(ErrorCode::invalid_argument, "--from-rank must be below the checkpoint's number of ranks, ", ranks);
  return rank ? Viewer{.rank = *rank, .world_size = ranks} : Viewer{};
}

Assembly open_whole(Disk& disk, const Record& record, std::optional<std::uint32_t> rank) {
  return Assembly::open(disk, record, whole_viewer(rank, record.size_of_job()));
}

// Left uninitialised, so that a small checkpoint touches few pages.
Batch::Batch(const Assembly& assembly) : assembly_(&assembly), buffer_(new std::byte[kBytes]) {}

bool Batch::has_room(std::uint64_t size_bytes) const {
  return fills_.size() < kMostBoxes && used_bytes_ + size_bytes <= kBytes;
}

std::span<const std::byte> Batch::add(const Tensor& tensor, const Box& box) {
  Tensor target = Tensor::view(buffer_.get() + used_bytes_, tensor.dtype, box.shape);
  const std::span<const std::byte> bytes(buffer_.get() + used_bytes_, target.size_bytes());
  used_bytes_ += round_up(bytes.size(), kAlignment);
  if (box.shape != tensor.shape) target = shard(std::move(target), tensor.shape, box.offset);
  fills_.push_back({placeholder_of(tensor).array, std::move(target)});
  return bytes;
}

void Batch::read(const std::function<void()>& poll) {
  if (!fills_.empty()) assembly_->read(fills_, poll);
  fills_.clear();
  used_bytes_ = 0;
}

}  // namespace ckptd::exchange
