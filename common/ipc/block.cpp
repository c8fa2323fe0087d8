#include "common/ipc/block.hpp"

namespace ckptd {

Block::Kind Block::kind_of(const SharedMemory& memory) {
  return reinterpret_cast<const Prefix*>(memory.bytes().data())->kind;
}

SharedMemory Block::create_memory(Kind kind, std::uint64_t ring_key, std::uint64_t capacity_bytes) {
  auto memory = SharedMemory::create(kind == Kind::slot ? "ckptd-slot" : "ckptd-slot-data",
                                     kHeaderBytes + capacity_bytes);
  memory.commit_pages(0, kHeaderBytes);
  Prefix& prefix = *reinterpret_cast<Prefix*>(memory.bytes().data());
  prefix.kind = kind;
  prefix.ring_key = ring_key;
  return memory;
}

std::shared_ptr<Segment> Segment::create(std::uint64_t ring_key, std::uint64_t capacity_bytes) {
  auto segment = std::make_shared<Segment>(create_memory(Kind::segment, ring_key, capacity_bytes));
  segment->prefix().state = kOpen;
  return segment;
}

std::uint64_t serving_bytes(const Segments& segments, std::uint64_t pool_bytes) {
  std::uint64_t total = 0;
  for (const auto& segment : segments) total += segment->serves(pool_bytes) ? segment->capacity() : 0;
  return total;
}

}  // namespace ckptd
