// Chooses the snapshot to restore, and where each rank reads it from.

#include <algorithm>
#include <map>
#include <set>
#include <unordered_set>

#include "common/os/system.hpp"
#include "common/state/json.hpp"
#include "common/state/tree.hpp"
#include "common/state/tree_codec.hpp"
#include "libclient/restore/assembly.hpp"
#include "libclient/restore/plan.hpp"
#include "libclient/restore/restore.hpp"
#include "store/chunks/chunk_reader.hpp"
#include "store/format/catalog.hpp"
#include "store/format/files.hpp"
#include "store/format/run_file.hpp"

namespace ckptd {
namespace {

// How often a reader chooses again because a live job removed its checkpoint.
constexpr int kMostRounds = 100;
constexpr double kLookAgain_s = 0.6;
constexpr std::size_t kShownPaths = 8;

// What a rank finds of one candidate. The last in this list that any rank finds counts for all.
enum class Finding : std::uint8_t { ready, needs_all_parts, absent, unhealthy, damaged, overtaken };

// One rank's way to the candidate in hand.
struct Route {
  Assembly assembly;
  CheckpointInfo info;
  std::optional<SlotView> slot;
  std::unique_ptr<Plan> plan;
};

class Restorer {
 public:
  Restorer(const RestoreContext& context, const Value* into, const RestoreOptions& options)
      : context_(context), disk_(context.disk), group_(context.group), into_(into), options_(options) {
    for (const SlotView& view : context.ring) {
      if (const auto header = view.slot->header(view.state.sequence))
        in_ring_[header->id] = {view, header->world_size};
    }
  }

  std::optional<Recovered> run() {
    const bool leads = group_.rank() == 0;
    for (int round = 0; round < kMostRounds; ++round) {
      faults_.clear();
      std::vector<CheckpointId> listed;
      std::vector<CheckpointId> ids;
      // Whatever all ranks can restore, rank 0 can see.
      group_.together([&] {
        if (leads && context_.fetch) remote_ = read_catalog(disk_);
        if (leads) ids = candidates(listed = list_checkpoints(disk_));
      });
      Finding finding = Finding::absent;
      for (const CheckpointId& id : group_.share(ids)) {
        finding = attempt_anywhere(id);
        if (finding == Finding::ready) return announce(id);
        if (finding == Finding::overtaken) break;
      }
      if (finding == Finding::overtaken || group_.any(leads && listed != list_checkpoints(disk_))) continue;
      group_.together([&] {
        if (leads || !faults_.empty()) check_is_new();
      });
      return std::nullopt;
    }
    fail(ErrorCode::busy, "the job in ", in_quotes(disk_.root()),
         " removes its checkpoints faster than they can be read, or its nodes do not see the same ones. Pin "
         "one");
  }

 private:
  struct InRing {
    SlotView view;
    std::uint32_t world_size;
  };

  [[nodiscard]] bool picks(Pick pick) const {
    const auto* chosen = std::get_if<Pick>(&options_.step);
    return chosen != nullptr && *chosen == pick;
  }

  std::vector<CheckpointId> candidates(const std::vector<CheckpointId>& listed) {
    if (picks(Pick::best)) {
      ranking_ = RunFile::read(disk_).value_or(RunFile{}).retention.ranking;
      History history = History::read(disk_);
      history.damaged.insert(remote_.damaged.begin(), remote_.damaged.end());
      const auto entries = with_remote(std::move(history.entries), remote_);
      for (const auto& [id, fault] : history.damaged) {
        if (!entries.contains(id)) faults_.push_back(fault);
      }
      return ranked(entries, ranking_);
    }
    std::set<CheckpointId> ids(listed.begin(), listed.end());
    for (const auto& [id, held] : in_ring_) ids.insert(id);
    for (const auto& [id, fault] : remote_.damaged) ids.insert(id);
    for (const auto& [id, entry] : remote_.whole) {
      if (entry.record.healthy || !picks(Pick::healthy)) ids.insert(id);
    }
    if (const auto* step = std::get_if<std::int64_t>(&options_.step)) {
      std::erase_if(ids, [step](const CheckpointId& id) { return id.step != *step; });
    } else if (const auto* info = std::get_if<CheckpointInfo>(&options_.step)) {
      const auto named = CheckpointId::parse(info->path.filename().string());
      std::erase_if(ids, [&](const CheckpointId& id) {
        return named ? id != *named : id.step != info->step || id.attempt != info->attempt;
      });
    }
    return {ids.rbegin(), ids.rend()};
  }

  Finding attempt_anywhere(const CheckpointId& id) {
    Finding finding = attempt(id);
    if (context_.fetch) finding = with_remote_help(id, finding);
    if (finding != Finding::damaged) return finding;
    if (!std::holds_alternative<Pick>(options_.step))
      throw CorruptCheckpoint(faults_.back() + ". `ckpt verify` shows which are whole");
    if (context_.viewer.world_size > group_.size())
      throw CorruptCheckpoint(faults_.back() + ". The other ranks may not see that, so name an earlier step");
    return finding;
  }

  // Even a checkpoint that was never uploaded may share its damaged pack with one that was.
  Finding with_remote_help(const CheckpointId& id, Finding finding) {
    const bool damaged = finding == Finding::damaged;
    if (!damaged && (finding != Finding::absent || !group_.any(remote_.holds(id)))) return finding;
    const FetchOutcome outcome = context_.fetch(id);
    if (outcome.gone) {
      gone_step_ = gone_step_.value_or(id.step);
      return Finding::overtaken;
    }
    if (!outcome.fault.empty()) {
      if (!damaged) faults_.push_back(cat("the checkpoint of step ", id.step, " is damaged"));
      faults_.back() += (damaged ? "; and " : ": ") + outcome.fault;
      return Finding::damaged;
    }
    if (outcome.is_new) fetched_.insert(id);
    const std::string fault = damaged ? faults_.back() : "";
    if (damaged) faults_.pop_back();
    finding = attempt(id);
    // The daemon may have mended it as soon as it heard of the damage.
    if (damaged && (outcome.changed || finding == Finding::ready))
      context_.warn(fault + ". It was mended from the remote");
    return finding == Finding::absent ? Finding::overtaken : finding;
  }

  Finding attempt(const CheckpointId& id) {
    Finding finding = prepare(id);
    if (finding == Finding::absent && wait_for_commit(id)) finding = prepare(id);
    if (finding == Finding::absent &&
        group_.any(disk_.exists(paths::commit_marker(id)) && !disk_.exists(paths::tombstone(id)))) {
      sleep_seconds(kLookAgain_s);  // it is committed, and some node does not see that yet
      return Finding::overtaken;
    }
    if (finding == Finding::absent && in_ring_.erase(id) > 0) lost_step_ = lost_step_.value_or(id.step);
    if (finding != Finding::ready) return finding;
    group_.together([this] {
      Plan& plan = *route_->plan;
      if (options_.strict && !plan.differences.empty()) throw StateMismatch(std::move(plan.differences));
      if (options_.check) options_.check(plan.state);
    });
    return vote(id, [&] { return read(id); });
  }

  Finding prepare(const CheckpointId& id) {
    route_.reset();
    record_.reset();
    Finding finding = vote(id, [&] { return from_own_part(id); });
    if (finding != Finding::needs_all_parts) return finding;
    finding = vote(id, [&] { return from_all_parts(id); });
    if (finding == Finding::ready) check_claims();
    return finding;
  }

  Finding vote(const CheckpointId& id, const std::function<Finding()>& work) {
    Finding own = Finding::damaged;
    std::string fault;
    group_.together([&] {
      try {
        own = work();
      } catch (const CorruptCheckpoint& error) {
        fault = cat("the checkpoint of step ", id.step, " is damaged: ", error.what());
        const auto* damage = dynamic_cast<const DamagedPack*>(&error);
        if (record_ && !disk_.exists(paths::record(id))) {
          own = Finding::overtaken;
        } else if (damage != nullptr && context_.on_damaged_pack) {
          context_.on_damaged_pack(damage->pack());
        }
      }
    });
    const std::int64_t size = group_.size();
    const std::int64_t worst = group_.max({static_cast<std::int64_t>(own) * size + group_.rank()})[0];
    const auto finding = static_cast<Finding>(worst / size);
    if (finding != Finding::damaged) return finding;
    faults_.push_back(group_.share(fault, static_cast<std::uint32_t>(worst % size)));
    return finding;
  }

  // A job of another layout, or one that has lost a ring, needs what the last job's daemons may still be
  // writing.
  bool wait_for_commit(const CheckpointId& id) {
    const auto held = in_ring_.find(id);
    const bool has = held != in_ring_.end();
    const bool is_own = has && held->second.world_size == group_.size();
    const auto votes = group_.max({has ? 1 : 0, is_own ? 0 : 1});
    if (votes[0] == 0 || (group_.size() == 1 && is_own)) return false;
    group_.together([&] {
      if (has) context_.persist(held->second.view.state.sequence, votes[1] == 0);
    });
    return true;
  }

  [[nodiscard]] Viewer viewer() const {
    Viewer viewer = context_.viewer;
    if (viewer.world_size == 0) viewer.world_size = record_->manifests.size();
    if (viewer.rank >= viewer.world_size)
      fail(ErrorCode::invalid_argument, "there is no rank ", viewer.rank, " in a job of ", viewer.world_size);
    return viewer;
  }

  Finding find_record(const CheckpointId& id) {
    if (!record_) record_ = read_record(disk_, id);
    if (!record_) return Finding::absent;
    return picks(Pick::healthy) && !record_->healthy ? Finding::unhealthy : Finding::ready;
  }

  [[nodiscard]] CheckpointInfo info_of(const Record& record) const {
    return record.info(disk_.root(), read_marks(disk_, record.id));
  }

  Finding from_own_part(const CheckpointId& id) {
    if (const auto held = in_ring_.find(id);
        held != in_ring_.end() && held->second.world_size == group_.size()) {
      if (const auto finding = from_memory(held->second.view)) return *finding;
    }
    if (const Finding finding = find_record(id); finding != Finding::ready) return finding;
    const Viewer who = viewer();
    // A new tree of whole tensors draws on every part.
    if (who.world_size != record_->manifests.size() || (into_ == nullptr && !who.keeps_boxes))
      return Finding::needs_all_parts;
    return plan_own({read_manifest(disk_, *record_, who.rank)}, who, info_of(*record_));
  }

  Finding plan_own(Part part, const Viewer& who, CheckpointInfo info) {
    std::vector<Part> parts;
    parts.push_back(std::move(part));
    route_.emplace(Route{Assembly(disk_, std::move(parts), who), std::move(info)});
    try {
      plan(false);
    } catch (const Error& error) {
      if (who.world_size == 1 ||
          (error.code() != ErrorCode::mismatch && error.code() != ErrorCode::not_found))
        throw;
      return Finding::needs_all_parts;
    }
    const bool fits = route_->plan->differences.empty() && !route_->plan->drops_tensors;
    return who.world_size == 1 || fits ? Finding::ready : Finding::needs_all_parts;
  }

  Finding from_all_parts(const CheckpointId& id) {
    if (const Finding finding = find_record(id); finding != Finding::ready) return finding;
    route_.emplace(Route{Assembly::open(disk_, *record_, viewer()), info_of(*record_)});
    plan(group_.size() > 1);
    return Finding::ready;
  }

  void plan(bool among_ranks) {
    Assembly& assembly = route_->assembly;
    route_->plan = plan_restore(assembly, into_, options_, among_ranks);
    for (const Fill& fill : route_->plan->fills) assembly.check(fill.array, box_of(fill.target));
    for (const Value* node : route_->plan->homeless)
      assembly.check(placeholder_of(node->as_tensor()).array, box_of(node->as_tensor()));
  }

  // Each pipeline stage takes only some keys, but every key must go to some rank.
  void check_claims() {
    Plan& plan = *route_->plan;
    const std::unordered_set<std::string_view> unclaimed(plan.unclaimed.begin(), plan.unclaimed.end());
    const auto doubtful = group_.share(plan.unclaimed);
    Group::Values claimed;
    for (const std::string& path : doubtful) claimed.push_back(unclaimed.contains(path) ? 0 : 1);
    claimed = group_.max(std::move(claimed));
    for (std::size_t i = 0; i < doubtful.size(); ++i) {
      if (claimed[i] == 0)
        plan.differences.push_back(
            cat(path_label(doubtful[i]), " is in the checkpoint but in no rank's state"));
    }
  }

  // Empty when the slot cannot serve. The daemon may retire an older one at any time.
  std::optional<Finding> from_memory(const SlotView& view) {
    try {
      Snapshot snapshot = view.slot->snapshot();
      if (!is_still_there(view)) return std::nullopt;
      CheckpointInfo info = info_of(snapshot);
      if (picks(Pick::healthy) && !info.healthy) return Finding::unhealthy;
      cuda::Pins* pins = &static_cast<ClientSlot&>(*view.slot).pins;
      const Finding finding =
          plan_own({{snapshot.header, std::move(snapshot.description)}, snapshot.data, pins}, context_.viewer,
                   std::move(info));
      route_->slot = view;
      return finding;
    } catch (const CorruptCheckpoint& error) {
      if (is_still_there(view)) faults_.emplace_back(error.what());
      return std::nullopt;
    }
  }

  static bool is_still_there(const SlotView& view) { return view.slot->state().holds(view.state.sequence); }

  CheckpointInfo info_of(const Snapshot& snapshot) {
    const SnapshotHeader& header = snapshot.header;
    const Description& description = snapshot.description;
    try {
      if (const auto record = read_record(disk_, header.id)) return info_of(*record);
    } catch (const CorruptCheckpoint& error) {
      context_.warn(error.what());
    }
    // Without a checkpoint to compare with, no NaN is new.
    const auto nonfinite = holds_checkpoints(disk_) ? find_nonfinite(snapshot, context_.copy_threads)
                                                    : std::vector<std::uint32_t>();
    return {.step = header.id.step,
            .attempt = header.id.attempt,
            .time = header.time,
            .metrics = description.metrics,
            .metadata = from_json(description.metadata),
            .raw_bytes = description.raw_bytes(),
            .temporary = true,
            .healthy = is_healthy(disk_, header, description, nullptr, nonfinite)};
  }

  void place_new_tensors() {
    Plan& plan = *route_->plan;
    const auto& parts = route_->assembly.parts();
    const bool in_job = context_.viewer.world_size > 1;
    if (options_.allocate && (in_job || parts[0].manifest.header.world_size > 1)) {
      std::set<std::string> recorded;
      for (const Value* node : plan.homeless) {
        if (node->as_tensor().device.find(':') != std::string::npos)
          recorded.insert(node->as_tensor().device);
      }
      const bool spans_own_devices = parts.size() == 1 && recorded.size() > 1;
      use_own_devices(plan, in_job && !spans_own_devices);
    }
    allocate_homeless(plan, options_);
  }

  Finding read(const CheckpointId& id) {
    place_new_tensors();
    double polled_at_s = monotonic_seconds();
    const auto poll = [&] {
      if (!context_.on_wait || monotonic_seconds() - polled_at_s < 0.05) return;
      context_.on_wait();
      polled_at_s = monotonic_seconds();
    };
    route_->assembly.read(route_->plan->fills, poll, context_.copy_threads);
    if (!route_->slot || is_still_there(*route_->slot)) return Finding::ready;
    in_ring_.erase(id);
    return Finding::overtaken;
  }

  void warn_of(std::vector<std::string> paths, const std::string& before, std::string_view after) {
    std::erase_if(paths, [this](const std::string& path) { return !is_selected(options_.keys, path); });
    if (paths.empty()) return;
    const std::size_t more = paths.size() - std::min(paths.size(), kShownPaths);
    paths.resize(paths.size() - more);
    for (std::string& path : paths) path = path_label(path);
    context_.warn(cat(before, join(paths, ", "), more > 0 ? cat(" and ", more, " more") : "", after));
  }

  Recovered announce(const CheckpointId& id) {
    auto& [assembly, info, slot, plan] = *route_;
    info.healthy = !group_.any(!info.healthy);
    for (const std::string& fault : faults_) context_.warn(cat(fault, ". Using step ", id.step, " instead"));
    if (!info.healthy) {
      context_.warn(cat("step ", id.step,
                        " is unhealthy: its loss or its tensors are not finite. Restore the \"healthy\" step "
                        "to go back before that"));
    }
    if (!plan->differences.empty())
      context_.warn(cat("parts of the state were not restored:\n  ", join(plan->differences, "\n  ")));
    const Manifest& first = assembly.parts()[0].manifest;
    const std::string job =
        cat("step ", id.step, " was saved with a world size of ", first.header.world_size);
    warn_of(assembly.merged.withheld,
            job + ", so its per-rank values are not restored: ", ". `load` with `rank` reads any one rank's");
    warn_of(assembly.merged.substituted,
            job + ", and these differed between its ranks, so the lowest rank's are used: ", "");
    const bool same_layout = assembly.parts().size() == 1 && first.header.world_size == group_.size();
    const std::uint64_t slot_bytes =
        same_layout ? first.header.data_bytes + encode(first.description).size() : 0;
    const Source source = slot ? Source::memory : fetched_.contains(id) ? Source::remote : Source::disk;
    return {{std::move(plan->state), id.step, source, std::move(info), std::move(plan->differences)},
            id,
            slot_bytes};
  }

  // Throws unless finding nothing means that the run is new.
  void check_is_new() {
    const std::string run = in_quotes(disk_.root());
    if (!faults_.empty())
      fail(ErrorCode::corrupt, "no whole checkpoint is left in ", run, ":\n  ", join(faults_, "\n  "));
    if (in_ring_.empty() && !holds_checkpoints(disk_) && remote_.whole.empty() && remote_.damaged.empty()) {
      if (gone_step_) {
        fail(ErrorCode::not_found, "the remote of ", run, " had step ", *gone_step_,
             " when the run was opened, and now has no checkpoint. To start over, open the run again");
      }
      if (lost_step_)
        context_.warn(
            cat("some rank's part of step ", *lost_step_, " is lost, and no earlier step was persisted"));
      return;
    }
    if (picks(Pick::best)) {
      fail(ErrorCode::not_found, "no healthy checkpoint in ", run, " has the metric ",
           in_quotes(ranking_.metric), ". Pass it to `save`, or name another in retention.keep_best");
    }
    fail(ErrorCode::not_found, run,
         picks(Pick::healthy) ? " has no healthy checkpoint" : " has no checkpoint of that step",
         ". `ckpt ls` shows what it has");
  }

  const RestoreContext& context_;
  Disk& disk_;
  const Group& group_;
  const Value* into_;
  const RestoreOptions& options_;
  std::map<CheckpointId, InRing> in_ring_;
  Catalog remote_;  // on rank 0
  std::set<CheckpointId> fetched_;
  Ranking ranking_;
  std::vector<std::string> faults_;
  std::optional<std::int64_t> lost_step_;
  std::optional<std::int64_t> gone_step_;  // from the remote
  std::optional<Record> record_;
  std::optional<Route> route_;
};

}  // namespace

std::optional<Recovered> recover(const RestoreContext& context, const Value* into,
                                 const RestoreOptions& options) {
  return Restorer(context, into, options).run();
}

}  // namespace ckptd
