// The snapshots in this rank's own ring.

#include <algorithm>

#include "libclient/peers/peers.hpp"
#include "libclient/restore/lenders.hpp"
#include "libclient/restore/run_history.hpp"
#include "libclient/restore/snapshot_source.hpp"

namespace ckptd {
namespace {

class RingSource final : public SnapshotSource {
 public:
  explicit RingSource(SourceQuery& query) : query_(query), context_(query.context) {
    for (const SlotView& view : context_.session->snapshots()) {
      const auto header = view.slot->header(view.state.sequence);
      if (!header) continue;
      const bool is_own = context_.session->is_own(*header);
      // When every rank has its ring, what some lack was never captured, and there is no write to wait for.
      if (!(is_own && view.state.tentative && context_.ranks_have_floor))
        held_[header->id] = {view, is_own && !view.state.streamed};
    }
  }

  void list(Candidates& candidates) override {
    for (const auto& [id, held] : held_) candidates.ids.insert(id);
  }

  Lookup open(const CheckpointId& id, Parts parts) override {
    const auto held = held_.find(id);
    if (parts == Parts::all || held == held_.end() || !held->second.is_own) return Finding::absent;
    // Jobs on different nodes' own disks may have used the same attempt number.
    if (context_.session->opened().own_disks && !query_.nonce) return Finding::absent;
    const SlotView& view = held->second.view;
    try {
      Snapshot snapshot = view.slot->snapshot(context_.session->ring().segments);
      if (!is_still_there(view) || snapshot.header.nonce != query_.nonce.value_or(snapshot.header.nonce))
        return Finding::absent;
      auto lenders = resolve_borrowed(*context_.session, snapshot);
      held->second.is_own = lenders.has_value();
      if (!lenders) return Finding::absent;
      held->second.lenders = std::move(*lenders);
      const auto committed = committed_info(id);
      CheckpointInfo info = committed ? *committed : info_of_snapshot(snapshot.header, snapshot.description);
      std::vector<Part> own;
      own.push_back(
          {{snapshot.header.in_job(), std::move(snapshot.description)}, std::move(snapshot.chunks)});
      OpenedSnapshot opened{Assembly(context_.disk, std::move(own), context_.viewer), std::move(info),
                            context_.viewer, Source::memory};
      if (!committed && query_.wants_healthy) opened.info.healthy = judge_health(opened.assembly);
      if (!committed && !query_.wants_healthy)
        opened.judge_health = [this](const Assembly& assembly) { return judge_health(assembly); };
      if (query_.wants_healthy && !opened.info.healthy) return Finding::unhealthy;
      return opened;
    } catch (const CorruptCheckpoint& error) {
      if (is_still_there(view)) query_.faults.emplace_back(error.what());
      return Finding::absent;
    }
  }

  bool still_holds(const CheckpointId& id) override {
    const Held& held = held_.at(id);
    if (is_still_there(held.view) && std::ranges::all_of(held.lenders, is_still_there)) return true;
    held_.erase(id);
    return false;
  }

  // A job of another layout, or one that has lost a ring, needs what the last job's daemons may still be
  // writing.
  Finding supply(const CheckpointId& id, Finding finding,
                 const std::function<Finding()>& try_again) override {
    // Where nodes have disks of their own, no write can bring a part within reach that is not now.
    if (finding != Finding::absent || context_.peers->own_disks()) return finding;
    const auto held = held_.find(id);
    const bool has = held != held_.end();
    const bool is_own = has && held->second.is_own;
    const Group& group = context_.group;
    const auto votes = group.max({has ? 1 : 0, is_own ? 0 : 1});
    if (votes[0] != 0 && !(group.size() == 1 && is_own)) {
      group.together([&] {
        if (has) wait_for_write(held->second.view.state.sequence, votes[1] == 0);
      });
      finding = try_again();
    }
    if (finding == Finding::absent && has) lost_.insert(id);
    return finding;
  }

  bool is_empty() override {
    return context_.peers->own_disks() || std::all_of(held_.begin(), held_.end(), [this](const auto& item) {
             return lost_.contains(item.first);
           });
  }

  void report_losses() override {
    if (lost_.empty()) return;
    context_.warn(cat("some rank's part of step ", lost_.rbegin()->step,
                      " is lost, and no earlier step was persisted"));
  }

 private:
  struct Held {
    SlotView view;
    bool is_own;  // it was saved by a job of this size, and its chunks are in this node's memory
    std::vector<SlotView> lenders;
  };

  // The daemon may retire an older slot at any time.
  static bool is_still_there(const SlotView& view) { return view.slot->state().holds(view.state.sequence); }

  // Until it is durable or given up, if it is owed. With `demand`, it is owed first.
  void wait_for_write(std::uint64_t sequence, bool demand) const {
    if (demand) context_.session->owe(sequence, Cause::requested);
    try {
      context_.session->request(protocol::Flush{sequence}, "the ranks' last snapshots to be written");
    } catch (const Error& error) {
      if (demand || error.code() != ErrorCode::not_found) throw;
    }
  }

  [[nodiscard]] std::optional<CheckpointInfo> committed_info(const CheckpointId& id) const {
    if (context_.peers->own_disks()) return context_.peers->info_of(id);
    Disk& disk = context_.disk;
    try {
      if (const auto record = read_record(disk, id)) return record->info(disk.root(), read_marks(disk, id));
    } catch (const CorruptCheckpoint& error) {
      context_.warn(error.what());
    }
    return std::nullopt;
  }

  [[nodiscard]] bool judge_health(const Assembly& assembly) const {
    const Part& part = assembly.parts()[0];
    const Description& description = part.manifest.description;
    return is_healthy(context_.disk, context_.session->new_header(part.manifest.header.id, 0), description,
                      nullptr,
                      find_nonfinite(description.arrays, *part.in_memory, context_.copy_threads, part.seen));
  }

  SourceQuery& query_;
  const RestoreContext& context_;
  std::map<CheckpointId, Held> held_;
  std::set<CheckpointId> lost_;  // held here, but whole nowhere
};

}  // namespace

std::unique_ptr<SnapshotSource> ring_source(SourceQuery& query) {
  return query.context.session != nullptr ? std::make_unique<RingSource>(query) : nullptr;
}

}  // namespace ckptd
