// Chooses the snapshot to restore, the same on all ranks, and reads it from the first source that has it.

#include <algorithm>
#include <set>
#include <unordered_set>

#include "common/os/system.hpp"
#include "common/state/key_set.hpp"
#include "common/state/tree.hpp"
#include "common/state/tree_codec.hpp"
#include "libclient/restore/fallback.hpp"
#include "libclient/restore/plan.hpp"
#include "libclient/restore/snapshot_source.hpp"
#include "store/format/run_file.hpp"

namespace ckptd {
namespace {

// How often a reader chooses again because a live job removed its checkpoint.
constexpr int kMostRounds = 100;
constexpr std::size_t kShownPaths = 8;

// Says why a step was tried that the caller did not expect.
class MismatchAfterDamage final : public StateMismatch {
 public:
  MismatchAfterDamage(const StateMismatch& mismatch, const std::string& preface)
      : StateMismatch(mismatch.differences()), message_(preface + mismatch.what()) {}
  [[nodiscard]] const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;  // unlike a string, it is copied without throwing
};

struct Listing {
  std::vector<CheckpointId> candidates;  // in the order in which to try them
  CheckpointId newest;                   // of all, whether a candidate or not
  CKPTD_FIELDS(candidates, newest)
};

class Restorer {
 public:
  Restorer(const RestoreContext& context, const Value* into, const RestoreOptions& options)
      : context_(context),
        group_(context.group),
        into_(into),
        options_(options),
        query_{context, picks(Pick::best), picks(Pick::healthy),
               into == nullptr && !context.viewer.keeps_boxes, !options.keys.empty()} {
    for (const auto make : kSnapshotSources) {
      if (auto source = make(query_)) sources_.push_back(std::move(source));
    }
  }

  // Its errors say so if `into` may have been changed.
  std::optional<Recovered> run() {
    std::optional<CheckpointId> id;
    try {
      id = choose();
      if (!id && written_step_)
        fail(ErrorCode::not_found, "the checkpoints in ", in_quotes(context_.disk.root()),
             " have been removed");
    } catch (const StateMismatch& mismatch) {
      if (query_.faults.empty()) throw;
      throw MismatchAfterDamage(mismatch, fallback_preface());
    } catch (const Error& error) {
      const bool lacks_key = error.code() == ErrorCode::not_found && !query_.faults.empty();
      const std::string message = cat(lacks_key ? fallback_preface() : "", error.what());
      if (written_step_) throw_after_writing(error.code(), message);
      if (lacks_key) fail(error.code(), message);
      throw;
    }
    return id ? std::optional(report(*id)) : std::nullopt;
  }

  std::optional<CheckpointId> locate() {
    reads_ = false;
    return choose();
  }

 private:
  using Parts = SnapshotSource::Parts;

  // Goes through the candidates until one is restored.
  std::optional<CheckpointId> choose() {
    const bool leads = group_.rank() == 0;
    for (int round = 0; round < kMostRounds; ++round) {
      query_.faults.clear();
      for (const auto& source : sources_) source->survey();
      group_.together([&] {
        if (leads) listing_.candidates = list_candidates();
      });
      listing_ = group_.share(listing_);
      untried_ = listing_.candidates;
      Finding finding = Finding::absent;
      for (const CheckpointId& id : listing_.candidates) {
        untried_ = untried_.subspan(1);
        tried_step_ = id.step;
        finding = restore_from_anywhere(id);
        if (finding == Finding::ready) return id;
        if (finding == Finding::overtaken) break;
      }
      if (finding == Finding::overtaken || group_.any(leads && has_any_source_changed())) continue;
      group_.together([&] {
        if (leads || !query_.faults.empty()) check_is_new();
      });
      return std::nullopt;
    }
    fail(ErrorCode::busy, "the job in ", in_quotes(context_.disk.root()),
         " removes its checkpoints faster than they can be read, or its nodes do not see the same ones. Pin "
         "one");
  }

  [[noreturn]] void throw_after_writing(ErrorCode code, const std::string& message) const {
    fail(code, message,
         "\nThe state was being filled in place, so it may have been changed, and hold parts of step ",
         written_step_.value_or(0), ". Build it anew before you use it or restore into it");
  }

  [[nodiscard]] std::string fallback_preface() const {
    return cat(query_.faults.empty() ? "a checkpoint was removed while it was read" : query_.faults.back(),
               ". Step ", tried_step_, " cannot take its place: ");
  }

  // StateMismatch promises that nothing was changed.
  [[noreturn]] void throw_mismatch(std::vector<std::string> differences) const {
    if (!written_step_) throw StateMismatch(std::move(differences));
    throw CorruptCheckpoint(fallback_preface() + join(differences, "; "));
  }

  [[nodiscard]] bool picks(Pick pick) const {
    const auto* chosen = std::get_if<Pick>(&options_.step);
    return chosen != nullptr && *chosen == pick;
  }

  std::vector<CheckpointId> list_candidates() {
    Candidates found;
    for (const auto& source : sources_) source->list(found);
    if (!found.ids.empty()) listing_.newest = *found.ids.rbegin();
    troubles_ = context_.troubles != nullptr ? *context_.troubles : read_troubles(context_.disk);
    if (query_.wants_best) {
      set_standings(found.entries, troubles_);
      ranking_ = RunFile::read(context_.disk).value_or(RunFile{}).retention.ranking;
      for (const auto& [id, fault] : found.damaged) {
        if (!found.entries.contains(id)) query_.faults.push_back(fault);
      }
      return ranked(found.entries, ranking_);
    }
    std::set<CheckpointId>& ids = found.ids;
    std::erase_if(ids, [this](const CheckpointId& id) { return !is_wanted(id); });
    std::vector<CheckpointId> order(ids.rbegin(), ids.rend());
    troubles_.demote(order, picks(Pick::healthy) ? Standing::troubled : Standing::abandoned);
    return order;
  }

  [[nodiscard]] bool is_wanted(const CheckpointId& id) const {
    if (context_.admits) return context_.admits(id);
    if (const auto* step = std::get_if<std::int64_t>(&options_.step)) return id.step == *step;
    const auto* info = std::get_if<CheckpointInfo>(&options_.step);
    if (info == nullptr) return true;
    const auto named = CheckpointId::parse(info->path.filename().string());
    return named ? id == *named : id.step == info->step && id.attempt == info->attempt;
  }

  bool has_any_source_changed() {
    return std::any_of(sources_.begin(), sources_.end(),
                       [](const auto& source) { return source->has_changed_since_listed(); });
  }

  Finding restore_from_anywhere(const CheckpointId& id) {
    Finding finding = restore(id);
    for (const auto& source : sources_) {
      if (finding == Finding::absent || finding == Finding::damaged)
        finding = source->supply(id, finding, [&] { return restore(id); });
    }
    if (finding != Finding::damaged) return finding;
    const std::string& fault = query_.faults.back();
    if (!std::holds_alternative<Pick>(options_.step))
      throw CorruptCheckpoint(fault + ". `ckpt verify` shows which are whole");
    if (context_.viewer.world_size > group_.size())
      throw CorruptCheckpoint(fault + ". The other ranks may not see that, so name an earlier step");
    return finding;
  }

  // Nothing is changed before every rank has a plan that fits.
  Finding restore(const CheckpointId& id) {
    Finding finding = plan_together(id, Parts::own);
    if (finding == Finding::needs_all_parts) {
      finding = plan_together(id, Parts::all);
      if (finding == Finding::ready) check_claims();
    }
    if (finding != Finding::ready || !reads_) return finding;
    group_.together([this] { accept_plan(); });
    return read(id);
  }

  void accept_plan() {
    if (options_.strict && !plan_->differences.empty()) throw_mismatch(std::move(plan_->differences));
    if (!overwrites_all(plan_->fills, written_))
      throw CorruptCheckpoint(fallback_preface() + "it lacks some of the tensors that were being filled");
    try {
      if (options_.check) options_.check(plan_->state);
    } catch (const std::exception& refusal) {
      if (!written_step_) throw;
      throw CorruptCheckpoint(fallback_preface() + refusal.what());
    }
  }

  // Runs `work` on each rank, and returns the worst of their findings.
  Finding vote(const CheckpointId& id, const std::function<Finding()>& work) {
    Finding own = Finding::damaged;
    std::string fault;
    group_.together([&] {
      try {
        own = work();
      } catch (const CorruptCheckpoint& error) {
        fault = cat("the checkpoint of step ", id.step, " is damaged: ", error.what());
        own = source_->on_damage(id, error);
      } catch (const StateMismatch& mismatch) {
        throw_mismatch(mismatch.differences());
      } catch (const SystemError& error) {
        // On a network file system, that is how a file reads once another node has removed it.
        if (error.number() != ESTALE) throw;
        own = Finding::overtaken;
      }
    });
    const std::int64_t size = group_.size();
    const std::int64_t worst = group_.max({static_cast<std::int64_t>(own) * size + group_.rank()})[0];
    const auto finding = static_cast<Finding>(worst / size);
    if (finding != Finding::damaged) return finding;
    query_.faults.push_back(group_.share(fault, static_cast<std::uint32_t>(worst % size)));
    return finding;
  }

  Finding plan_together(const CheckpointId& id, Parts parts) {
    parts_ = parts;
    plan_.reset();
    opened_.reset();
    query_.is_served = false;
    for (const auto& source : sources_) source->prepare(id, parts);
    return vote(id, [&] { return plan(id, parts); });
  }

  Finding plan(const CheckpointId& id, Parts parts) {
    for (const auto& source : sources_) {
      source_ = source.get();
      auto lookup = source->open(id, parts);
      if (auto* opened = std::get_if<OpenedSnapshot>(&lookup)) {
        opened_.emplace(std::move(*opened));
        if (parts == Parts::own && opened_->viewer.world_size > 1) return plan_from_own_part();
        make_plan(parts == Parts::all && group_.size() > 1);
        return Finding::ready;
      }
      if (std::get<Finding>(lookup) != Finding::absent) return std::get<Finding>(lookup);
    }
    return Finding::absent;
  }

  // What does not fit may be in another rank's part.
  Finding plan_from_own_part() {
    try {
      make_plan(false);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::mismatch && error.code() != ErrorCode::not_found) throw;
      return Finding::needs_all_parts;
    }
    return plan_->differences.empty() && !plan_->drops_tensors ? Finding::ready : Finding::needs_all_parts;
  }

  void make_plan(bool among_ranks) {
    Assembly& assembly = opened_->assembly;
    plan_ = plan_restore(assembly, into_, options_, among_ranks);
    for (const Fill& fill : plan_->fills) assembly.check(fill.array, box_of(fill.target));
    for (const Value* node : plan_->new_tensors)
      assembly.check(placeholder_of(node->as_tensor()).array, box_of(node->as_tensor()));
  }

  // Each pipeline stage takes only some keys, but every key must go to some rank.
  void check_claims() {
    Plan& plan = *plan_;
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

  void place_new_tensors() {
    Plan& plan = *plan_;
    const auto& parts = opened_->assembly.parts();
    const bool in_job = context_.viewer.world_size > 1;
    if (options_.allocate && (in_job || parts[0].manifest.header.world_size > 1)) {
      std::set<std::string> recorded;
      for (const Value* node : plan.new_tensors) {
        if (node->as_tensor().device.find(':') != std::string::npos)
          recorded.insert(node->as_tensor().device);
      }
      const bool spans_own_devices = parts.size() == 1 && recorded.size() > 1;
      use_own_devices(plan, in_job && !spans_own_devices);
    }
    allocate_new_tensors(plan, options_);
  }

  // Fills the plan's tensors on all ranks. Where damage would leave `into` mixed, it first fills only the
  // new ones, and checks the chunks of the others.
  Finding read(const CheckpointId& id) {
    std::vector<Fill>& fills = plan_->fills;
    const std::size_t in_place = fills.size();
    const bool from_disk = opened_->source != Source::memory;
    const auto any = group_.max({in_place > 0 ? 1 : 0, from_disk ? 1 : 0});
    const bool changes_into = any[0] != 0;
    const bool checks_first = changes_into && any[1] != 0 && group_.any(wants_check_first());
    const auto set_writable = [&fills](std::size_t begin, std::size_t end, bool writable) {
      for (std::size_t i = begin; i < end; ++i) fills[i].target.writable = writable;
    };
    Finding finding = vote(id, [&] {
      place_new_tensors();
      set_writable(in_place, fills.size(), true);
      if (!checks_first) return Finding::ready;
      set_writable(0, in_place, false);
      return read_fills(id);
    });
    if (finding != Finding::ready) return finding;
    if (checks_first) {
      fills.resize(in_place);
      set_writable(0, in_place, true);
    }
    if (changes_into) written_step_ = id.step;
    finding = vote(id, [&] { return read_fills(id); });
    if (finding != Finding::ready)
      written_.assign(fills.begin(), fills.begin() + static_cast<std::ptrdiff_t>(in_place));
    return finding;
  }

  [[nodiscard]] bool wants_check_first() const {
    if (into_ == nullptr) return false;
    if (!query_.faults.empty()) return !written_step_;  // where there is damage, there may be more
    const bool may_fall_back =
        std::holds_alternative<Pick>(options_.step) && context_.viewer.world_size <= group_.size();
    return may_fall_back &&
           should_check_first({context_, *into_, options_, *opened_, *plan_, parts_ == Parts::all}, untried_);
  }

  Finding read_fills(const CheckpointId& id) {
    double polled_at_s = monotonic_seconds();
    const auto poll = [&] {
      if (!context_.on_wait || monotonic_seconds() - polled_at_s < 0.05) return;
      context_.on_wait();
      polled_at_s = monotonic_seconds();
    };
    opened_->assembly.read(plan_->fills, poll, context_.copy_threads);
    if (opened_->judge_health) opened_->info.healthy = opened_->judge_health(opened_->assembly);
    return source_->still_holds(id) ? Finding::ready : Finding::overtaken;
  }

  void warn_of(std::vector<std::string> paths, const std::string& before, std::string_view after) {
    const KeySet keys(options_.keys);
    std::erase_if(paths, [&keys](const std::string& path) { return !keys.touches(path); });
    if (paths.empty()) return;
    const std::size_t more = paths.size() - std::min(paths.size(), kShownPaths);
    paths.resize(paths.size() - more);
    for (std::string& path : paths) path = path_label(path);
    context_.warn(cat(before, join(paths, ", "), more > 0 ? cat(" and ", more, " more") : "", after));
  }

  Recovered report(const CheckpointId& id) {
    auto& [assembly, info, viewer, source, judge_health] = *opened_;
    info.healthy = !group_.any(!info.healthy);
    for (const std::string& fault : query_.faults)
      context_.warn(cat(fault, ". Using step ", id.step, " instead"));
    for (const auto& each : sources_) each->on_restored(id, picks(Pick::newest));
    if (!info.healthy) {
      context_.warn(cat("step ", id.step,
                        " is unhealthy: its loss or its tensors are not finite. Restore the \"healthy\" step "
                        "to go back before that"));
    }
    if (info.healthy && picks(Pick::newest) && context_.session != nullptr &&
        troubles_.standing_of(id) != Standing::sound) {
      context_.warn(cat("step ", id.step,
                        " was saved during trouble with the loss, the gradients or replicas. ",
                        "`rollback` goes back to a state from before that"));
    }
    if (!plan_->differences.empty())
      context_.warn(cat("parts of the state were not restored:\n  ", join(plan_->differences, "\n  ")));
    const Manifest& first = assembly.parts()[0].manifest;
    const std::string job =
        cat("step ", id.step, " was saved with a world size of ", first.header.world_size);
    warn_of(assembly.merged.withheld,
            job + ", so its per-rank values are not restored: ", ". `load` with `rank` reads any one rank's");
    warn_of(assembly.merged.substituted,
            job + ", and these differed between its ranks, so the lowest rank's are used: ", "");
    for (const auto& each : sources_) source = each->origin(id, source);
    return {{std::move(plan_->state), id.step, source, std::move(info), std::move(plan_->differences)},
            id,
            listing_.newest};
  }

  // Throws unless finding nothing means that the run is new.
  void check_is_new() {
    const std::string run = in_quotes(context_.disk.root());
    if (!query_.faults.empty())
      fail(ErrorCode::corrupt, "no whole checkpoint is left in ", run, ":\n  ", join(query_.faults, "\n  "));
    for (const auto& source : sources_)
      source->refuse_if_lost([this](const CheckpointId& id) { return is_wanted(id); });
    if (context_.admits) fail(ErrorCode::not_found, context_.none_admitted);
    if (std::all_of(sources_.begin(), sources_.end(),
                    [](const auto& source) { return source->is_empty(); })) {
      for (const auto& source : sources_) source->report_losses();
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
  const Group& group_;
  const Value* into_;
  const RestoreOptions& options_;
  SourceQuery query_;
  std::vector<std::unique_ptr<SnapshotSource>> sources_;
  Ranking ranking_;
  Troubles troubles_;  // on rank 0
  bool reads_ = true;
  Listing listing_;
  std::span<const CheckpointId> untried_;
  // Set on all ranks once any may have written to `into`, with this rank's fills of a read that failed.
  std::optional<std::int64_t> written_step_;
  std::vector<Fill> written_;
  // For the candidate in hand.
  std::int64_t tried_step_ = 0;
  Parts parts_ = Parts::own;
  SnapshotSource* source_ = nullptr;
  std::optional<OpenedSnapshot> opened_;
  std::unique_ptr<Plan> plan_;
};

}  // namespace

std::optional<Recovered> recover(const RestoreContext& context, const Value* into,
                                 const RestoreOptions& options) {
  return Restorer(context, into, options).run();
}

std::optional<CheckpointId> find_newest(const RestoreContext& context) {
  const RestoreOptions options;
  return Restorer(context, nullptr, options).locate();
}

}  // namespace ckptd
