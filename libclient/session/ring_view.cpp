#include "libclient/session/ring_view.hpp"

#include "libclient/cuda/release.hpp"

namespace ckptd {
namespace {

template <class Kind>
struct Pinned final : Kind, cuda::Pins {
  explicit Pinned(SharedMemory mapped) : Kind(std::move(mapped)), cuda::Pins(this->memory().bytes()) {}
};

// Its last owner does not wait for it to be unpinned. It stays mapped until then, or new memory at its
// address would pass for pinned.
template <class Kind>
std::shared_ptr<Kind> make_pinned(SharedMemory memory) {
  return {new Pinned<Kind>(std::move(memory)), [](Pinned<Kind>* block) {
            block->any() ? cuda::release_later([block] { delete block; }) : delete block;
          }};
}

}  // namespace

std::vector<std::shared_ptr<Block>> RingView::map(std::vector<Fd> fds) {
  RingView now;
  std::vector<std::shared_ptr<Block>> added;
  for (Fd& fd : fds) {
    const std::uint64_t id = inode_of(fd.get());
    if (auto slot = find_block(slots, id)) {
      now.slots.push_back(std::move(slot));
    } else if (auto segment = find_block(segments, id)) {
      now.segments.push_back(std::move(segment));
    } else if (SharedMemory memory(std::move(fd)); Block::kind_of(memory) == Block::Kind::segment) {
      added.push_back(now.segments.emplace_back(make_pinned<Segment>(std::move(memory))));
    } else if (Block::kind_of(memory) == Block::Kind::slot) {
      added.push_back(now.slots.emplace_back(make_pinned<Slot>(std::move(memory))));
    }
  }
  slots = std::move(now.slots);
  segments = std::move(now.segments);
  return added;
}

std::vector<std::shared_ptr<Block>> RingView::blocks() const {
  std::vector<std::shared_ptr<Block>> all(segments.begin(), segments.end());
  all.insert(all.end(), slots.begin(), slots.end());
  return all;
}

cuda::Pins& pins_of(Block& block) { return dynamic_cast<cuda::Pins&>(block); }

}  // namespace ckptd
