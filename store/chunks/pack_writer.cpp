#include "store/chunks/pack_writer.hpp"

#include <algorithm>

#include "common/os/system.hpp"
#include "store/format/files.hpp"

namespace ckptd {
namespace {

constexpr std::size_t kBuffers = PackWriter::kDepth + kLanes;
constexpr std::size_t kMostOpenFiles = 64;
// Below this, gathering costs less than a write of its own.
constexpr std::size_t kLeastDirectBytes = 128 * kKiB;

}  // namespace

NewPacks::NewPacks(Disk& disk, const SnapshotHeader& header, std::uint64_t max_file_bytes,
                   std::uint64_t expected_bytes)
    : disk_(disk),
      header_(header),
      token_(random_u64()),
      max_file_bytes_(max_file_bytes),
      expected_bytes_(expected_bytes) {}

NewPacks::~NewPacks() {
  if (kept_) return;
  for (Open& open : packs_) {
    open.file.reset();
    try {
      disk_.remove(paths::pack(open.pack.name));
    } catch (const Error&) {
      continue;  // a later sweep takes it
    }
  }
}

NewPacks::Space NewPacks::reserve(Lane lane, std::uint64_t size_bytes) {
  const Lock lock(mutex_);
  auto& current = current_[static_cast<std::size_t>(lane)];
  if (!current || round_up(packs_[*current].pack.size_bytes, kBlockBytes) + size_bytes > max_file_bytes_) {
    if (current) packs_[*current].full = true;
    const std::string name = pack_name(header_.id, header_.rank, token_, packs_.size());
    // Apart, since GCC 12 destroys a nested aggregate twice when an initializer after it throws.
    auto file = disk_.create(paths::pack(name), true);
    packs_.push_back({{name}, std::move(file)});
    ++open_files_;
    current = packs_.size() - 1;
  }
  Open& open = packs_[*current];
  const std::uint64_t offset = round_up(open.pack.size_bytes, kBlockBytes);
  const std::uint64_t end = round_up(offset + size_bytes, kBlockBytes);
  if (end > open.allocated_bytes && expected_bytes_ > 0) {
    const std::uint64_t expected_rest = expected_bytes_ - std::min(expected_bytes_, reserved_bytes_);
    const std::uint64_t wanted = std::max(2 * end, lane == Lane::changing ? end + expected_rest : 0);
    open.allocated_bytes = std::max(end, std::min(wanted, max_file_bytes_));
    if (!open.file->preallocate(open.allocated_bytes)) expected_bytes_ = 0;
  }
  reserved_bytes_ += size_bytes;
  open.pack.size_bytes = offset + size_bytes;
  open.pack.payload_bytes += size_bytes;
  ++open.writes;
  return {open.file, *current, offset};
}

void NewPacks::seal(Open& open) {
  open.file->truncate(open.pack.size_bytes);
  open.file->sync();
  open.file->close();
  open.file.reset();
}

void NewPacks::written(std::uint32_t pack) {
  const Lock lock(mutex_);
  --packs_[pack].writes;
  // A sync in mid-flow stalls the writes, so it comes early only to bound the descriptors.
  if (open_files_ <= kMostOpenFiles) return;
  for (Open& open : packs_) {
    if (!open.file || !open.full || open.writes > 0) continue;
    seal(open);
    --open_files_;
  }
}

std::vector<Pack> NewPacks::finish(const std::function<void()>& on_progress) {
  const Lock lock(mutex_);
  std::vector<Pack> finished;
  for (Open& open : packs_) {
    if (open.file) seal(open);
    on_progress();
    finished.push_back(open.pack);
  }
  return finished;
}

PackWriter::PackWriter(Disk& disk, NewPacks& packs, std::function<void(std::uint64_t)> pace)
    : packs_(packs), pace_(std::move(pace)), memory_(kBuffers * kChunkBytes), transfers_(disk, kDepth + 1) {
  for (std::size_t i = kBuffers; i-- > 0;)
    free_buffers_.push_back(memory_.bytes().subspan(i * kChunkBytes, kChunkBytes));
}

NewPacks::Space PackWriter::write(Lane lane, std::span<const std::byte> bytes, std::size_t used,
                                  std::span<std::byte> buffer) {
  pace_(bytes.size());
  while (transfers_.in_flight() >= kDepth)
    transfers_.finish_one(true);  // one entry stays free for reading a base
  NewPacks::Space space = packs_.reserve(lane, used);
  transfers_.write(space.file, space.offset, bytes, [this, pack = space.pack, buffer] {
    if (!buffer.empty()) free_buffers_.push_back(buffer);
    packs_.written(pack);
  });
  return space;
}

void PackWriter::append(Lane lane, std::span<const std::byte> bytes, bool stable, Piece& piece) {
  piece.size_bytes = static_cast<std::uint32_t>(bytes.size());
  const bool aligned = (reinterpret_cast<std::uintptr_t>(bytes.data()) | bytes.size()) % kBlockBytes == 0;
  if (stable && aligned && bytes.size() >= kLeastDirectBytes) {
    const auto space = write(lane, bytes, bytes.size(), {});
    piece.pack = space.pack;
    piece.offset = space.offset;
    return;
  }
  Gathered& gathered = gathered_[static_cast<std::size_t>(lane)];
  if (gathered.used + bytes.size() > kChunkBytes) flush(lane);
  if (gathered.buffer.empty()) {
    while (free_buffers_.empty()) transfers_.finish_one(true);
    gathered.buffer = free_buffers_.back();
    free_buffers_.pop_back();
  }
  std::memcpy(gathered.buffer.data() + gathered.used, bytes.data(), bytes.size());
  piece.offset = gathered.used;
  gathered.used += bytes.size();
  gathered.pieces.push_back(&piece);
}

void PackWriter::flush(Lane lane) {
  const Gathered gathered = std::exchange(gathered_[static_cast<std::size_t>(lane)], {});
  if (gathered.used == 0) return;
  const auto padded = gathered.buffer.first(round_up(gathered.used, kBlockBytes));
  std::memset(padded.data() + gathered.used, 0, padded.size() - gathered.used);
  const auto space = write(lane, padded, gathered.used, gathered.buffer);
  for (Piece* piece : gathered.pieces) {
    piece->pack = space.pack;
    piece->offset += space.offset;
  }
}

void PackWriter::finish() {
  for (const Lane lane : {Lane::changing, Lane::bases, Lane::settled}) flush(lane);
  transfers_.finish_all();
}

bool PackWriter::disk_is_behind() {
  while (transfers_.finish_one(false)) {
  }
  return transfers_.in_flight() >= kDepth - 1;
}

}  // namespace ckptd
