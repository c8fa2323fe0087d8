#include "libclient/restore/outline.hpp"

#include "store/chunks/codec.hpp"

namespace ckptd {
namespace {

struct PackedOutline {
  std::string items;  // compressed, since the ranks' trees and names are much alike
  std::string fault;
  CKPTD_FIELDS(items, fault)
};

}  // namespace

Outline Outline::share(const Group& group, std::uint32_t world_size, const ReadManifest& read) {
  Outline outline;
  PackedOutline packed;
  group.together([&] {
    if (group.rank() != 0) return;
    try {
      for (std::uint32_t rank = 0; rank < world_size; ++rank) {
        auto manifest = read(rank);
        if (!manifest) return outline.items_.clear();
        std::vector<Hash> digests = array_digests(*manifest);
        manifest->chunks = {};
        manifest->packs = {};
        outline.items_.push_back({std::move(*manifest), std::move(digests)});
        Group::keep_alive();
      }
      if (group.size() > 1) packed.items = compress_text(encode(outline.items_));
    } catch (const CorruptCheckpoint& error) {
      packed.fault = error.what();
    } catch (const SystemError& error) {
      // On a network file system, that is how a file reads once another node has removed it.
      if (error.number() != ESTALE) throw;
      packed.fault = error.what();
    }
  });
  packed = group.share(packed);
  outline.fault_ = std::move(packed.fault);
  if (group.rank() != 0 && !packed.items.empty())
    outline.items_ = decode<std::vector<Item>>(expand_text(packed.items));
  return outline;
}

std::vector<Part> Outline::take_parts(const ReadPart& read) {
  if (!fault_.empty()) throw CorruptCheckpoint(fault_);
  std::vector<Part> parts;
  parts.reserve(items_.size());
  for (auto& [manifest, digests] : std::exchange(items_, {})) {
    parts.push_back({.manifest = std::move(manifest),
                     .read = [read, rank = static_cast<std::uint32_t>(parts.size())](
                                 const ReadOptions& options) { read(rank, options); },
                     .digests = std::move(digests)});
  }
  return parts;
}

}  // namespace ckptd
