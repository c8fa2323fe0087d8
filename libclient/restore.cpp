#include "libclient/restore.hpp"

#include <cstdio>
#include <set>

#include "common/json.hpp"
#include "common/simd.hpp"
#include "common/system.hpp"
#include "libclient/plan.hpp"
#include "store/chunk_reader.hpp"
#include "store/files.hpp"
#include "store/run_file.hpp"

namespace ckptd {
namespace {

// How often a reader chooses again because a live job removed its checkpoint.
constexpr int kMostRounds = 100;

class Restorer {
 public:
  Restorer(const RestoreContext& context, const Value* into, const RestoreOptions& options)
      : context_(context), disk_(context.disk), into_(into), options_(options) {
    for (const SlotView& view : context.ring) {
      if (const auto header = view.slot->header(view.state.sequence)) in_ring_[header->id] = view;
    }
  }

  std::optional<Recovered> run() {
    for (int round = 0; round < kMostRounds; ++round) {
      const auto listed = list_checkpoints(disk_);
      faults_.clear();
      overtaken_ = false;
      for (const CheckpointId& id : candidates(listed)) {
        if (auto recovered = attempt(id)) return announce(std::move(*recovered));
        if (overtaken_) break;
      }
      if (!overtaken_ && listed == list_checkpoints(disk_)) return nothing_found();
    }
    fail(ErrorCode::busy, "the job in ", in_quotes(disk_.root()),
         " removes its checkpoints faster than they can be read. Pin one");
  }

 private:
  [[nodiscard]] bool picks(Pick pick) const {
    const auto* chosen = std::get_if<Pick>(&options_.step);
    return chosen != nullptr && *chosen == pick;
  }

  std::vector<CheckpointId> candidates(const std::vector<CheckpointId>& listed) {
    if (picks(Pick::best)) {
      ranking_ = RunFile::read(disk_).value_or(RunFile{}).retention.ranking;
      const History history = History::read(disk_);
      for (const auto& [id, fault] : history.damaged) faults_.push_back(fault);
      return ranked(history.entries, ranking_);
    }
    std::set<CheckpointId> ids(listed.begin(), listed.end());
    for (const auto& [id, view] : in_ring_) ids.insert(id);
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

  std::optional<Recovered> attempt(const CheckpointId& id) {
    if (const auto found = in_ring_.find(id); found != in_ring_.end()) {
      if (auto recovered = from_memory(found->second)) return recovered;
    }
    bool was_committed = false;
    try {
      const auto record = read_record(disk_, id);
      was_committed = record.has_value();
      if (!record || (picks(Pick::healthy) && !record->healthy)) return std::nullopt;
      return from_disk(*record);
    } catch (const CorruptCheckpoint& error) {
      overtaken_ = was_committed && !disk_.exists(paths::record(id));
      if (overtaken_) return std::nullopt;
      const auto* damage = dynamic_cast<const DamagedPack*>(&error);
      if (damage != nullptr && context_.on_damaged_pack) context_.on_damaged_pack(damage->pack());
      faults_.push_back(cat("the checkpoint of step ", id.step, " is damaged: ", error.what()));
      if (!std::holds_alternative<Pick>(options_.step))
        throw CorruptCheckpoint(faults_.back() + ". `ckpt verify` shows which are whole");
      return std::nullopt;
    }
  }

  Recovered from_disk(const Record& record) {
    if (record.manifests.size() != 1) {
      fail(ErrorCode::invalid_argument, "checkpoint ", record.id.name(), " has ", record.manifests.size(),
           " ranks. Upgrade ckptd to read it");
    }
    const Manifest manifest = read_manifest(disk_, record);
    Plan plan = plan_restore(manifest.description, into_, options_);
    Filler filler(manifest.description.arrays, plan.fills);
    double polled_at_s = monotonic_seconds();
    read_chunks(disk_, manifest,
                {.wanted = [&](std::size_t, const ChunkPlace& place) { return filler.wants(place.array); },
                 .deliver = [&](const ChunkPlace& place,
                                std::span<const std::byte> bytes) { filler.deliver(place, bytes); },
                 .poll =
                     [&] {
                       if (!context_.on_wait || monotonic_seconds() - polled_at_s < 0.05) return;
                       context_.on_wait();
                       polled_at_s = monotonic_seconds();
                     }});
    filler.finish();
    return finish(std::move(plan), Source::disk, record.info(disk_.root(), read_marks(disk_, record.id)),
                  manifest.header, manifest.description);
  }

  std::optional<Recovered> from_memory(const SlotView& view) {
    // The daemon may retire an older slot at any time. What was read counts only if the slot is still the
    // same.
    const auto still_there = [&view] { return view.slot->state().holds(view.state.sequence); };
    try {
      const Snapshot snapshot = view.slot->snapshot();
      if (!still_there()) return std::nullopt;
      CheckpointInfo info = info_of(snapshot);
      if (picks(Pick::healthy) && !info.healthy) return std::nullopt;
      Plan plan = plan_restore(snapshot.description, into_, options_);
      Filler filler(snapshot.description.arrays, plan.fills);
      filler.deliver_all(snapshot.data, context_.copy_threads);
      filler.finish();
      if (!still_there()) return std::nullopt;
      return finish(std::move(plan), Source::memory, std::move(info), snapshot.header, snapshot.description);
    } catch (const CorruptCheckpoint& error) {
      if (still_there()) faults_.emplace_back(error.what());
      return std::nullopt;
    }
  }

  CheckpointInfo info_of(const Snapshot& snapshot) {
    const auto& [header, description, data] = snapshot;
    try {
      if (const auto record = read_record(disk_, header.id))
        return record->info(disk_.root(), read_marks(disk_, header.id));
    } catch (const CorruptCheckpoint& error) {
      context_.warn(error.what());
    }
    return {.step = header.id.step,
            .attempt = header.id.attempt,
            .time = header.time,
            .metrics = description.metrics,
            .metadata = from_json(description.metadata),
            .raw_bytes = description.raw_bytes(),
            .temporary = true,
            .healthy = looks_healthy(snapshot)};
  }

  // The verdict that the daemon would reach if it wrote this snapshot.
  bool looks_healthy(const Snapshot& snapshot) {
    if (!loss_is_finite(snapshot.description.metrics)) return false;
    const auto baseline = newest_record(
        disk_, [&](const Record& record) { return record.healthy && record.id < snapshot.header.id; });
    if (!baseline) return true;
    std::vector<std::uint32_t> nonfinite;
    const auto& arrays = snapshot.description.arrays;
    for (std::uint32_t i = 0; i < arrays.size(); ++i) {
      if (simd::has_nonfinite(arrays[i].dtype,
                              snapshot.data.subspan(arrays[i].slot_offset, arrays[i].size_bytes())))
        nonfinite.push_back(i);
    }
    try {
      return nonfinite.empty() ||
             !newly_nonfinite(snapshot.description, nonfinite, read_manifest(disk_, *baseline));
    } catch (const CorruptCheckpoint&) {
      return true;
    }
  }

  static Recovered finish(Plan plan, Source source, CheckpointInfo info, const SnapshotHeader& header,
                          const Description& description) {
    return {{std::move(plan.state), header.id.step, source, std::move(info), std::move(plan.differences)},
            header.id,
            header.data_bytes + encode(description).size()};
  }

  Recovered announce(Recovered recovered) {
    const Restored& restored = recovered.restored;
    for (const std::string& fault : faults_)
      context_.warn(cat(fault, ". Using step ", restored.step, " instead"));
    if (!restored.info.healthy) {
      context_.warn(cat("step ", restored.step,
                        " is unhealthy: its loss or its tensors are not finite. Restore the \"healthy\" step "
                        "to go back before that"));
    }
    if (!restored.differences.empty())
      context_.warn(cat("parts of the state were not restored:\n  ", join(restored.differences, "\n  ")));
    return recovered;
  }

  std::nullopt_t nothing_found() {
    const std::string run = in_quotes(disk_.root());
    if (!faults_.empty())
      fail(ErrorCode::corrupt, "no whole checkpoint is left in ", run, ":\n  ", join(faults_, "\n  "));
    if (in_ring_.empty() && !holds_checkpoints(disk_)) return std::nullopt;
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
  const Value* into_;
  const RestoreOptions& options_;
  std::map<CheckpointId, SlotView> in_ring_;
  Ranking ranking_;
  std::vector<std::string> faults_;
  bool overtaken_ = false;
};

}  // namespace

void warn_on_stderr(const std::string& message) {
  std::fprintf(stderr, "ckptd: warning: %s\n", message.c_str());
}

std::optional<Recovered> recover(const RestoreContext& context, const Value* into,
                                 const RestoreOptions& options) {
  return Restorer(context, into, options).run();
}

Restored load_tree(const std::filesystem::path& directory, const Value* into, const RestoreOptions& options,
                   const Warn& warn, const std::function<void()>& on_wait) {
  const auto disk = open_disk(absolute_path(directory));
  auto recovered = recover({*disk, warn, on_wait}, into, options);
  if (!recovered) fail(ErrorCode::not_found, "there is no checkpoint in ", in_quotes(disk->root()));
  return std::move(recovered->restored);
}

std::vector<CheckpointInfo> read_history(Disk& disk) {
  std::vector<CheckpointInfo> infos;
  for (const auto& [id, entry] : History::read(disk).entries)
    infos.push_back(entry.record.info(disk.root(), entry.marks));
  return infos;
}

std::optional<CheckpointInfo> read_latest(Disk& disk) {
  const auto record = newest_record(disk);
  return record ? std::optional(record->info(disk.root(), read_marks(disk, record->id))) : std::nullopt;
}

std::string absolute_path(const std::filesystem::path& directory) {
  if (directory.empty() || directory.native().find('\0') != std::string::npos) {
    fail(ErrorCode::invalid_argument, in_quotes(directory.native()), " is not the name of a directory");
  }
  std::error_code error;
  const auto absolute = std::filesystem::absolute(directory, error);
  if (error) throw SystemError(error.value(), "cannot find the working directory");
  std::filesystem::path tidy;
  for (const auto& part : absolute) {
    if (!part.empty() && part != ".") tidy /= part;
  }
  return tidy;
}

}  // namespace ckptd
