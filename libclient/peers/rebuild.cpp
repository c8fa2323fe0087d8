#include "libclient/peers/rebuild.hpp"

#include <algorithm>

#include "common/os/scope.hpp"
#include "store/format/files.hpp"
#include "store/history/archive.hpp"
#include "store/history/install.hpp"

namespace ckptd {
namespace {

constexpr const char* kIncomingCopy = "incoming";

// It may have to wait for a write of the daemon's into that folder.
Archive::Access lock_archive(Archive& archive, const Task& task) {
  constexpr double kLongestWrite_s = 1800;
  for (double waited_s = 0;; waited_s += 0.1) {
    try {
      return archive.lock(0);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::busy || waited_s > kLongestWrite_s) throw;
    }
    task.wait([] { return false; }, 0.1, 0.1);
  }
}

void fetch_share(const PeerContext& context, PartClient& client, const Task& task, const LackingCopy& copy,
                 std::uint32_t server, bool reuses_packs) {
  const CheckpointId& id = copy.share.id;
  const auto folder = folder_of(context.disk, paths::copies_of(copy.share.rank));
  StagedDisk staged(*folder, kIncomingCopy);
  const auto create = [&](const std::string& path) {
    staged.add(path);
    return staged.create(path, false);
  };
  const auto fetch_small = [&](const std::string& path) {
    const std::string text = client.small_file(server, copy.share, path);
    const auto file = create(path);
    write_all(*file, 0, std::as_bytes(std::span(text)));
    file->close();
  };
  remove_tree(*folder, kIncomingCopy);
  const AtScopeExit clear([&] { failure_in([&] { remove_tree(*folder, kIncomingCopy); }); });
  make_folder(*context.disk, paths::copies_of(copy.share.rank));
  make_folder(*folder, cat(kIncomingCopy, '/', paths::checkpoint(id)));
  folder->make_directory(cat(kIncomingCopy, '/', paths::kPacks));

  fetch_small(paths::record(id));
  const auto record = read_record(staged, id);
  if (!record || record->nonce != copy.share.nonce)
    fail(ErrorCode::corrupt, "rank ", server, " has sent another checkpoint");
  for (const std::string& path : record->manifest_paths()) fetch_small(path);
  for (const auto& [name, size_bytes] : record->packs) {
    if (reuses_packs && folder->size_of(paths::pack(name)) == size_bytes) continue;
    const auto file = create(paths::pack(name));
    client.copy_file(server, copy.share, paths::pack(name), size_bytes, *file);
    file->close();
  }
  const auto on_progress = [&] {
    ++context.progress;
    task.check();
  };
  if (const auto damage = find_damage(staged, *record, {.on_progress = on_progress}); !damage.empty())
    throw CorruptCheckpoint(
        cat("the copy on the node of rank ", server, " is damaged: ", damage.begin()->second));
  Archive archive(folder, true);
  const auto access = lock_archive(archive, task);
  if (!access.history().entries.contains(id))
    install_checkpoint(*folder, staged, {*record, copy.marks}, on_progress);
}

}  // namespace

std::vector<LackingCopy> plan_rebuild(const Inventory& inventory, const Topology& topology,
                                      std::uint32_t copies) {
  std::vector<LackingCopy> lacking;
  for (auto step = inventory.steps.rbegin(); step != inventory.steps.rend(); ++step) {
    if (!step->is_checkpoint()) continue;
    for (const KnownShare& share : step->shares) {
      if (share.nodes.empty() || share.nodes.size() > copies) continue;
      std::size_t count = share.nodes.size();
      for (const std::uint32_t node : topology.partners_of(share.nodes[0], topology.nodes())) {
        if (count > copies || std::ranges::binary_search(share.nodes, node)) continue;
        lacking.push_back(
            {{step->id, step->nonce, share.ranks.first()}, node, share.nodes, inventory.marks_of(step->id)});
        ++count;
      }
    }
  }
  return lacking;
}

void rebuild_copy(const PeerContext& context, PartClient& client, const Task& task, const LackingCopy& copy) {
  std::optional<protocol::Failure> failure;
  for (const std::uint32_t node : copy.holders) {
    const std::uint32_t server = context.topology.ranks_of(node)[0];
    // Retention may remove a pack that is here already, and one that a crash has left may be torn.
    for (const bool reuses_packs : {true, false}) {
      failure = failure_in([&] { fetch_share(context, client, task, copy, server, reuses_packs); });
      if (!failure) return;
      if (failure->code != ErrorCode::corrupt && failure->code != ErrorCode::not_found) break;
    }
  }
  if (failure) throw_error(failure->code, failure->message);
}

}  // namespace ckptd
