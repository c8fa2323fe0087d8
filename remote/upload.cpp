#include "remote/upload.hpp"

#include <algorithm>

#include "remote/fetch.hpp"
#include "remote/removal.hpp"
#include "store/format/attempt.hpp"
#include "store/format/files.hpp"
#include "store/history/install.hpp"
#include "store/history/retention.hpp"

namespace ckptd::remote {

// Does one step, under the upload lock.
class Uploader::StepRunner {
 public:
  StepRunner(Uploader& uploader, Context& context, const StepOptions& options)
      : uploader_(uploader),
        context_(context),
        disk_(*context.disk),
        options_(options),
        lock_(context.lock(paths::kUploadLock)),
        action_before_(std::exchange(uploader.last_action_, {})) {}

  Step run() {
    refresh_survey();
    auto& local = survey_.local.entries;
    if (options_.sends_notes_only) local.clear();
    if (options_.last) local.erase(local.upper_bound(*options_.last), local.end());
    std::erase_if(uploader_.corrupt_, [&local](const auto& item) { return !local.contains(item.first); });
    backlog_ = Backlog::of(local, survey_.catalog, uploader_.corrupt_ids());
    const Role role = find_role();
    const bool uploads = role != Role::bystander && !backlog_.waiting.empty();
    const auto next = uploads ? std::optional(choose_next()) : std::nullopt;
    options_.on_plan(backlog_, next);
    const bool noted = role != Role::bystander && send_notes(role, next);
    if (role != Role::bystander && !noted && remove(role)) return step_;
    if (next) upload(*next);
    if (next || noted || mend_known_damage()) return step_;

    uploader_.removals_fail_ = uploader_.newest_went_last_ = false;
    step_.done = true;
    const auto newest =
        local.empty() ? uploader_.corrupt_.end() : uploader_.corrupt_.find(local.rbegin()->first);
    if (newest != uploader_.corrupt_.end() && !survey_.catalog.whole.contains(newest->first))
      step_.newest_fault = newest->second;
    return step_;
  }

 private:
  enum class Role : std::uint8_t {
    bystander,  // writes nothing
    guest,      // adds to another directory's attempt, which may be under way
    claimant,
    owner,
  };

  void refresh_survey() {
    // A directory that was emptied may hold a new run by now.
    if (const auto& claim = options_.attempt) {
      const auto lease = Attempt::read(disk_, claim->attempt);
      if (lease ? lease->nonce != claim->nonce : !disk_.exists(paths::attempt(claim->attempt)))
        throw Refusal(ErrorCode::not_found, cat("the run in ", in_quotes(disk_.root()), " was deleted"));
    }
    survey_ = survey(context_, {.retention = options_.retention, .sent = std::exchange(uploader_.sent_, {})});
  }

  // Uploads alternate between the newest checkpoint and the oldest that retention keeps for good, such as a
  // pinned one. On a remote that never catches up, the latter would otherwise wait for ever.
  [[nodiscard]] CheckpointId choose_next() const {
    const CheckpointId newest = *backlog_.waiting.rbegin();
    if (!uploader_.newest_went_last_ || options_.last) return newest;
    Retention lasting = survey_.catalog.retention;
    lasting.keep_last = 0;
    auto kept = with_remote(survey_.local.entries, survey_.catalog);
    std::erase_if(kept, [this](const auto& item) { return !backlog_.kept.contains(item.first); });
    std::set<CheckpointId> chosen = backlog_.waiting;
    for (const CheckpointId& id : plan_removals(kept, lasting)) chosen.erase(id);
    return chosen.empty() ? newest : *chosen.begin();
  }

  // Empty while the directory has neither an attempt that saves nor a checkpoint.
  [[nodiscard]] std::optional<Claim> own_claim() const {
    if (options_.attempt) return Claim{options_.attempt->attempt, options_.attempt->nonce, survey_.uuid};
    if (survey_.local.entries.empty()) return std::nullopt;
    const Record& newest = survey_.local.entries.rbegin()->second.record;
    return Claim{newest.id.attempt, newest.nonce, survey_.uuid};
  }

  Role find_role() {
    const std::uint32_t theirs = survey_.newest_attempt;
    const auto& claims = survey_.newest_claims;
    const auto own = own_claim();
    if (options_.attempt && is_superseded(disk_, own->attempt) && own->attempt < theirs && survey_.is_ours)
      return Role::bystander;  // the daemon of this directory's next job has the work now
    const bool informed = !survey_.unseen_attempt;
    if (own && informed && (own->attempt > theirs || (own->attempt == theirs && claims.empty())))
      return Role::claimant;
    const bool disputed =
        own && own->attempt == theirs &&
        std::ranges::any_of(claims, [&own](const Claim& claim) { return claim.nonce != own->nonce; });
    if (survey_.is_ours && !disputed) return Role::owner;
    if (!options_.attempt && !options_.by_hand) return Role::bystander;
    if (options_.by_hand && !disputed && informed && theirs <= newest_attempt(disk_)) return Role::guest;
    throw Refusal(ErrorCode::busy,
                  cat("another job has taken over ", context_.rclone.label(), " as attempt ", theirs,
                      ", so nothing more from ", in_quotes(disk_.root()), " goes there. ",
                      options_.by_hand && !disputed ? "`ckpt pull` catches up with it"
                                                    : "Give each job its own run_id"));
  }

  // Fails when two steps in a row do the same, as with a remote that takes files and then does not list them.
  void begin_action(const std::string& action) {
    if (action == action_before_)
      fail(ErrorCode::io, context_.rclone.label(), " does not list what rclone has just done there");
    uploader_.last_action_ = action;
  }

  // The claim, run.json and the marks. Returns whether any was due.
  bool send_notes(Role role, const std::optional<CheckpointId>& next) {
    std::map<std::string, std::string> notes;
    if (role == Role::claimant) notes[own_claim()->path()];
    const std::string run_file = read_file(disk_, paths::kRun, limits::kRecordBytes).value_or("");
    const bool is_sound = survey_.catalog.run_file.starts_with('{');
    if (run_file != survey_.catalog.run_file && (role != Role::guest || !is_sound))
      notes[paths::kRun] = run_file;
    for (const auto& [id, marks] : read_all_marks(disk_)) {
      if (id != next && !survey_.catalog.whole.contains(id)) continue;
      for (const auto& [mark, on] :
           {std::pair(kPinMark, marks.pinned), std::pair(kRegularMark, marks.regular),
            std::pair(kProtectMark, marks.protect)}) {
        if (on && !survey_.files.contains(paths::mark(id, mark))) notes[paths::mark(id, mark)];
      }
    }
    if (notes.empty()) return false;
    Paths names;
    std::string action;
    disk_.make_directory(kSent);
    for (const auto& [path, text] : notes) {
      if (const std::size_t slash = path.find('/'); slash != std::string::npos)
        disk_.make_directory(cat(kSent, '/', path.substr(0, slash)));
      replace_file(disk_, cat(kSent, '/', path), text);
      names.push_back(path);
      action += path + text;
    }
    begin_action(action);
    context_.rclone.upload(kSent, "", names);
    for (const std::string& path : names) {
      if (!Claim::parse(path)) disk_.remove(cat(kSent, '/', path));  // a claim stays, to show whose it is
    }
    uploader_.sent_ = std::move(notes);
    return true;
  }

  // Retention that fails leaves too much behind, which must not hold up an upload.
  bool remove(Role role) {
    if (options_.last || options_.sends_notes_only || uploader_.removals_fail_) return false;
    try {
      const bool owns = role == Role::owner;
      const bool leads =
          options_.attempt ? !is_superseded(disk_, options_.attempt->attempt) : options_.by_hand;
      const Removal removal = Removal::plan(context_, survey_, backlog_, {owns && leads, owns});
      if (removal.empty()) {
        if (owns) remove_empty_directories(context_, survey_);
        return false;
      }
      begin_action(cat("remove ", removal.checkpoints.size(), join(removal.files, " ")));
      lock_.confirm();
      removal.carry_out(context_);
      step_.removed = removal.checkpoints;
    } catch (const Error& error) {
      if (context_.monitor.cancelled) throw;
      uploader_.removals_fail_ = true;
      step_.warnings.push_back(cat("retention on the remote stopped: ", error.what()));
    }
    return true;
  }

  void upload(const CheckpointId& id) {
    // It is wanted again, as by a pin, and its removal has not got through.
    if (survey_.dropped.contains(id)) return set_note(disk_, id.name(), kDroppedNote, false);
    const Record record = survey_.local.entries.at(id).record;  // the survey will be replaced
    try {
      send(record);
    } catch (const Error& error) {
      uploader_.last_action_.clear();
      if (!disk_.exists(paths::record(id)) && !disk_.is_deleted()) return;  // retention was quicker
      if (error.code() != ErrorCode::corrupt) throw;
      uploader_.corrupt_[id] = cat("step ", id.step, " is damaged, and was not uploaded: ", error.what());
      step_.warnings.push_back(uploader_.corrupt_[id]);
    }
  }

  // Throws CorruptCheckpoint unless the local copy is whole, or can be made so. It passes over the packs that
  // other nodes check.
  void check(const Record& record, const std::function<bool(const std::string&)>& is_elsewhere) {
    std::unordered_set<std::uint64_t> pieces;
    const auto is_unproven = [&](const std::string& pack, std::uint64_t offset) {
      const std::uint64_t piece = HashBits()(hash_of(cat(pack, offset)));
      pieces.insert(piece);
      if (is_elsewhere(pack)) return false;
      const auto size = record.packs.find(pack);
      return !uploader_.verified_.contains(piece) || size == record.packs.end() ||
             !survey_.has(paths::pack(pack), size->second);
    };
    const auto damage = find_damage(disk_, record, {is_unproven, [this] { context_.monitor.beat(true); }});
    if (!damage.empty()) {
      if (!disk_.exists(paths::record(record.id))) fail(ErrorCode::not_found, "it has been removed");
      for (const auto& [name, fault] : damage) mark_damaged(disk_, name);
      try {
        fetch(context_, survey_, record.id);
      } catch (const CorruptCheckpoint&) {
        throw CorruptCheckpoint(damage.begin()->second);
      }
      for (const auto& [name, fault] : damage) step_.mended.insert(name);
    }
    uploader_.verified_ = std::move(pieces);
  }

  void send_packs(const Record& record, Paths packs) {
    Delegation others(context_, record.id, packs, options_.node);
    check(record, [&others](const std::string& pack) { return others.has(pack); });
    begin_action(uploader_.last_action_ + record.id.name());
    const bool is_shared_out =
        std::erase_if(packs, [&others](const std::string& pack) { return others.has(pack); }) > 0;
    context_.rclone.upload(paths::kPacks, paths::kPacks, packs);
    std::set<std::string> left = others.wait();
    // The same URL may lead elsewhere on another node.
    if (is_shared_out) refresh_survey();
    for (const auto& [name, size_bytes] : record.packs) {
      if (others.has(name) && !survey_.has(paths::pack(name), size_bytes)) left.insert(name);
    }
    if (left.empty()) return;
    check(record, [&left](const std::string& pack) { return !left.contains(pack); });
    context_.rclone.upload(paths::kPacks, paths::kPacks, {left.begin(), left.end()});
  }

  void send(const Record& record) {
    const CheckpointId& id = record.id;
    // It is not known which pack of a damaged remote copy is at fault, so all are sent again. Not so a pack
    // that is damaged here, even in a place that this checkpoint does not need.
    const bool is_damaged_there = noted_subjects(disk_, kDamagedNote).contains(id.name());
    const std::set<std::string> doubtful = damaged_packs(disk_);
    Listing files;
    Paths packs;
    for (const auto& [name, size_bytes] : record.packs) {
      files[paths::pack(name)] = size_bytes;
      if (survey_.has(paths::pack(name), size_bytes) && (!is_damaged_there || doubtful.contains(name)))
        continue;
      packs.push_back(name);
      step_.bytes += size_bytes;
    }
    send_packs(record, std::move(packs));

    const std::string directory = paths::checkpoint(id);
    const auto name_of = [&directory](const std::string& path) { return path.substr(directory.size() + 1); };
    Paths manifests;
    for (const std::string& path : record.manifest_paths()) {
      manifests.push_back(name_of(path));
      step_.bytes += files[path] = disk_.size_of(path).value_or(0);
    }
    context_.rclone.upload(directory, directory, manifests);

    refresh_survey();
    if (find_role() == Role::bystander) return;
    for (const auto& [path, size_bytes] : files) {
      if (!survey_.has(path, size_bytes))
        fail(ErrorCode::io, context_.rclone.label(), " does not list ", in_quotes(path),
             " as it was uploaded");
    }
    const std::string text = read_file(disk_, paths::record(id), limits::kLargestRecordBytes).value_or("");
    Record::parse(text, disk_.label(paths::record(id)));
    lock_.confirm();
    context_.rclone.upload(directory, directory, {name_of(paths::record(id))});
    set_note(disk_, id.name(), kDamagedNote, false);
    uploader_.sent_[paths::record(id)] = text;
    step_.bytes += text.size();
    step_.uploaded = id;
    uploader_.newest_went_last_ = id == *backlog_.waiting.rbegin();
    uploader_.removals_fail_ = false;
  }

  // What the scrub, `ckpt verify` or a writer has found. Returns whether any was mended.
  bool mend_known_damage() {
    std::set<std::string> packs = damaged_packs(disk_);
    std::erase_if(uploader_.unmendable_, [&packs](const std::string& name) { return !packs.contains(name); });
    std::erase_if(packs, [this](const std::string& name) {
      return uploader_.unmendable_.contains(name) || !survey_.files.contains(paths::pack(name));
    });
    if (packs.empty() || options_.last || options_.is_restoring()) return false;
    bool gave_way = false;
    try {
      const BeatListener listener(context_.monitor, [&] {
        gave_way = options_.is_restoring();
        if (gave_way) fail(ErrorCode::daemon, "mending gave way to a restore");
      });
      step_.mended = mend(context_, survey_, packs);
    } catch (const Error&) {
      if (!gave_way) throw;
      return false;
    }
    uploader_.unmendable_.merge(packs);
    if (!step_.mended.empty()) uploader_.corrupt_.clear();
    return !step_.mended.empty();
  }

  Uploader& uploader_;
  Context& context_;
  Disk& disk_;
  const StepOptions& options_;
  HeartbeatLock lock_;
  std::string action_before_;
  Survey survey_;
  Backlog backlog_;
  Step step_;
};

Uploader::Step Uploader::step(Context& context, const StepOptions& options) {
  try {
    return StepRunner(*this, context, options).run();
  } catch (const Error&) {
    last_action_.clear();
    throw;
  }
}

std::set<CheckpointId> Uploader::corrupt_ids() const {
  std::set<CheckpointId> ids;
  for (const auto& [id, fault] : corrupt_) ids.insert(id);
  return ids;
}

}  // namespace ckptd::remote
