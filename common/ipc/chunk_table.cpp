#include "common/ipc/chunk_table.hpp"

#include <algorithm>

namespace ckptd {

std::uint16_t ChunkTable::number_of(const std::shared_ptr<Block>& block) {
  const auto number =
      static_cast<std::size_t>(std::find(blocks.begin(), blocks.end(), block) - blocks.begin());
  if (number == blocks.size()) blocks.push_back(block);
  return static_cast<std::uint16_t>(number);
}

bool ChunkTable::is_damaged() const {
  return std::ranges::any_of(blocks, [](const auto& block) {
    const auto* segment = dynamic_cast<const Segment*>(block.get());
    return segment != nullptr && segment->is_damaged();
  });
}

std::uint64_t ChunkTable::held_bytes() const {
  std::uint64_t total = 0;
  for (const ChunkRef& ref : refs) total += ref.is_borrowed() ? 0 : ref.size_bytes;
  return total;
}

std::span<std::byte> ChunkTable::take_run(std::size_t& chunk, std::size_t end) const {
  const ChunkRef& first = refs[chunk];
  std::uint64_t size = 0;
  for (; chunk < end; size += refs[chunk++].size_bytes) {
    const ChunkRef& ref = refs[chunk];
    if (ref.place != ChunkRef::Place::block || ref.block != first.block || ref.offset != first.offset + size)
      break;
  }
  return blocks[first.block]->payload().subspan(first.offset, size);
}

}  // namespace ckptd
