#include "remote/survey.hpp"

#include <algorithm>
#include <charconv>

#include "common/os/system.hpp"
#include "remote/staging.hpp"
#include "store/format/attempt.hpp"
#include "store/format/files.hpp"
#include "store/format/locks.hpp"
#include "store/format/run_file.hpp"

namespace ckptd::remote {
namespace {

constexpr std::string_view kClaims = "claims/";
constexpr int kMostListings = 3;
constexpr const char* kSeenNote = "seen";  // another directory's claim that was the newest at an opening

std::string subject_of(const Claim& claim) { return claim.path().substr(kClaims.size()); }

class Surveyor {
 public:
  Surveyor(Context& context, const SurveyOptions& options)
      : context_(context),
        disk_(*context.disk),
        options_(options),
        staging_(disk_, context.rclone, cat(paths::kRemote, "/survey")) {
    const auto last = Catalog::read_as_listed(disk_);
    const std::string url = shown_url(context.options.url);
    // Until a job or a user says what the remote should keep, it keeps all.
    if (!last || last->url != url || last->run_id != context.run_id) {
      last_ = {url, context.run_id, {.keep_last = INT64_MAX, .keep_protected = INT64_MAX}};
    } else {
      last_ = *last;
    }
    found_.catalog = {url, context.run_id, options.retention.value_or(last_.retention),
                      context.options.max_backlog};
  }

  // Empty when a file went between the listing and its download.
  std::optional<Survey> run() {
    found_.files = context_.rclone.list();
    sort_files();
    check_not_vanished();
    if (!download_news()) return std::nullopt;
    for (const auto& [id, size_bytes] : records_) classify(id, size_bytes);
    found_.local = History::read(disk_);
    find_unseen_claims();
    identify();
    take_notes();
    return std::move(found_);
  }

 private:
  void sort_files() {
    for (const auto& [path, size_bytes] : found_.files) {
      std::uint32_t attempt = 0;
      if (const auto claim = Claim::parse(path)) {
        claims_.push_back(*claim);
        attempt = claim->attempt;
      } else if (const auto owner = pack_owner(pack_at(path))) {
        attempt = owner->attempt;
      } else if (const auto owned = checkpoint_file_at(path)) {
        attempt = owned->id.attempt;
        if (path == paths::record(owned->id)) records_[owned->id] = size_bytes;
      }
      found_.newest_attempt = std::max(found_.newest_attempt, attempt);
    }
    for (const Claim& claim : claims_) {
      if (claim.attempt == found_.newest_attempt) found_.newest_claims.push_back(claim);
    }
    found_.is_ours =
        !found_.newest_claims.empty() &&
        std::ranges::all_of(found_.newest_claims, [this](const Claim& claim) { return is_ours(claim); });
    std::ranges::sort(claims_, std::greater(), &Claim::attempt);
    noted_damaged_ = noted_subjects(disk_, kDamagedNote);
  }

  bool is_ours(const Claim& claim) {
    if (disk_.exists(cat(kSent, '/', claim.path()))) return true;
    const auto lease = Attempt::read(disk_, claim.attempt);
    return lease && lease->nonce == claim.nonce;
  }

  // Nothing here ever empties a remote, so this is most likely a mount that has gone.
  void check_not_vanished() const {
    const bool held_run = !last_.run_file.empty() || !last_.whole.empty() || !last_.damaged.empty();
    if (!held_run || found_.files.contains(paths::kRun) || !claims_.empty() || !records_.empty()) return;
    fail(ErrorCode::io, "cannot reach ", context_.rclone.label(),
         ": the run that was there is not listed. If it was deleted on purpose, delete ",
         disk_.label(paths::kRemote), " too");
  }

  // Claims older than one that is known here need no check. A copy of the remote has the claims themselves.
  void find_unseen_claims() {
    const std::set<std::string> seen = noted_subjects(disk_, kSeenNote);
    std::uint32_t known = 0;
    for (const Claim& claim : claims_) {
      if (claim.attempt < known) break;
      const auto is_of_claim = [&claim](const auto& item) {
        return item.first.attempt == claim.attempt && item.second.record.nonce == claim.nonce;
      };
      if (seen.contains(subject_of(claim)) || is_ours(claim) || disk_.exists(claim.path()) ||
          std::ranges::any_of(found_.local.entries, is_of_claim)) {
        known = claim.attempt;
      } else {
        found_.unseen_attempt = claim.attempt;
      }
    }
  }

  [[nodiscard]] bool was_sent(const std::string& path) const {
    const auto sent = options_.sent.find(path);
    return sent != options_.sent.end() && found_.has(path, sent->second.size());
  }

  [[nodiscard]] bool is_known(const CheckpointId& id, std::uint64_t size_bytes) const {
    const auto known = last_.record_bytes.find(id);
    return known != last_.record_bytes.end() && known->second == size_bytes;
  }

  bool download_news() {
    Paths news;
    const auto want = [&](const std::string& path) {
      const auto file = found_.files.find(path);
      if (file != found_.files.end() && file->second <= limits::kLargestRecordBytes && !was_sent(path))
        news.push_back(path);
    };
    for (const auto& [id, size_bytes] : records_) {
      if (!is_known(id, size_bytes)) want(paths::record(id));
    }
    // Another job may have rewritten it. The one that holds the newest claim knows that none has.
    if (found_.is_ours && !options_.adopt && !was_sent(paths::kRun) &&
        found_.has(paths::kRun, last_.run_file.size())) {
      found_.catalog.run_file = last_.run_file;
    } else {
      want(paths::kRun);
    }
    if (!staging_.download(news)) return false;
    if (found_.catalog.run_file.empty()) found_.catalog.run_file = text_of(paths::kRun);
    return true;
  }

  std::string text_of(const std::string& path) {
    if (was_sent(path)) return options_.sent.at(path);
    return staging_.files().contains(path)
               ? read_file(staging_, path, limits::kLargestRecordBytes).value_or("")
               : "";
  }

  [[nodiscard]] std::string label_of(const std::string& path) const {
    return cat(in_quotes(path), " on ", context_.rclone.label());
  }

  void classify(const CheckpointId& id, std::uint64_t size_bytes) {
    Catalog& catalog = found_.catalog;
    const auto marked = [&](const char* mark) { return found_.files.contains(paths::mark(id, mark)); };
    Entry entry{{}, {marked(kPinMark), marked(kRegularMark), marked(kProtectMark)}};
    // A pin that is new on the remote is set here too. For older pins, the local directory decides.
    const auto before = last_.whole.find(id);
    if (entry.marks.pinned && (before == last_.whole.end() || !before->second.marks.pinned))
      new_pins_.push_back(id);
    try {
      const std::string path = paths::record(id);
      const std::string text = is_known(id, size_bytes) ? "" : text_of(path);
      if (is_given_up_marker(text)) {  // in a directory that was copied there by hand
        found_.dropped.insert(id);
        return;
      }
      entry.record = is_known(id, size_bytes) ? before->second.record : Record::parse(text, label_of(path));
      if (entry.record.id != id) fail(ErrorCode::corrupt, label_of(path), " belongs to another checkpoint");
    } catch (const CorruptCheckpoint& error) {
      catalog.damaged[id] = error.what();
      return;
    }
    nonces_[id.attempt] = entry.record.nonce;
    if (std::string fault = fault_of(entry.record); !fault.empty()) {
      catalog.damaged[id] = std::move(fault);
      found_.broken[id] = std::move(entry);
      return;
    }
    catalog.whole[id] = std::move(entry);
    catalog.record_bytes[id] = size_bytes;
  }

  [[nodiscard]] std::string fault_of(const Record& record) const {
    if (noted_damaged_.contains(record.id.name()))
      return label_of(paths::checkpoint(record.id)) + " fails its checksums";
    for (const std::string& path : record.manifest_paths()) {
      if (!found_.files.contains(path)) return label_of(path) + " is missing";
    }
    for (const auto& [name, size_bytes] : record.packs) {
      const std::string path = paths::pack(name);
      if (!found_.has(path, size_bytes))
        return label_of(path) + (found_.files.contains(path) ? " has the wrong size" : " is missing");
    }
    return {};
  }

  [[noreturn]] void refuse(const std::string& why) const {
    throw Refusal(
        ErrorCode::invalid_argument,
        cat(why,
            ", so nothing was overwritten. Choose another run_id, or start from an empty directory to "
            "go on from the remote"));
  }

  // Returns whether some attempt has checkpoints on both sides.
  bool compare_attempts() {
    std::optional<std::uint32_t> disputed;
    bool shared = false;
    for (const auto& [id, entry] : found_.local.entries) {
      const auto theirs = nonces_.find(id.attempt);
      if (theirs == nonces_.end()) continue;
      shared = true;
      if (theirs->second != entry.record.nonce) disputed = id.attempt;
    }
    if (!disputed) return shared;
    refuse(cat(in_quotes(disk_.root()), " and ", context_.rclone.label(),
               " have checkpoints of different jobs as attempt ", *disputed));
  }

  // Checkpoints that were saved here without knowing of another job must not count as newer than that job's.
  void check_not_forked() const {
    if (!found_.unseen_attempt) return;
    const auto theirs = records_.lower_bound({.attempt = *found_.unseen_attempt, .step = INT64_MIN});
    if (theirs == records_.end()) return;
    std::set<std::uint32_t> attempts{options_.unwritten_attempt};
    for (const auto& [id, entry] : found_.local.entries) attempts.insert(id.attempt);
    for (const std::uint32_t attempt : attempts) {
      if (attempt <= theirs->first.attempt || nonces_.contains(attempt)) continue;
      refuse(cat("attempt ", attempt, " in ", in_quotes(disk_.root()),
                 " did not know that another job went on in ", context_.rclone.label(), " as attempt ",
                 theirs->first.attempt));
    }
  }

  void note_claims_seen() {
    if (!std::exchange(found_.unseen_attempt, std::nullopt)) return;
    for (const Claim& claim : claims_) {
      if (claim.attempt == claims_.front().attempt) set_note(disk_, subject_of(claim), kSeenNote, true);
    }
  }

  std::optional<RunFile> their_run_file() {
    if (!found_.files.contains(paths::kRun)) return std::nullopt;
    try {
      return RunFile::parse(found_.catalog.run_file, label_of(paths::kRun));
    } catch (const CorruptCheckpoint& error) {
      if (!claims_.empty()) return std::nullopt;  // the claims identify the run, and an upload mends it
      throw Refusal(ErrorCode::invalid_argument,
                    cat(error.what(), ", and may be another program's. Choose another run_id"));
    }
  }

  void identify() {
    const auto ours = RunFile::read(disk_);
    if (!ours && !options_.adopt)
      throw Refusal(ErrorCode::not_found, cat(disk_.label(paths::kRun), " is missing"));
    auto theirs = their_run_file();
    std::set<std::string> uuids;
    for (const Claim& claim : claims_) uuids.insert(claim.uuid);
    if (theirs) uuids.insert(theirs->uuid);
    found_.uuid = ours ? ours->uuid : uuids.empty() ? "" : *uuids.begin();
    const std::string another =
        cat(context_.rclone.label(), " holds another run than ", in_quotes(disk_.root()));
    for (const std::string& uuid : uuids) {
      if (uuid != found_.uuid)
        refuse(cat(another, ": its UUID is ", printable(uuid), ", not ", printable(found_.uuid)));
    }
    // Where a UUID is lost, only the checkpoints can show that both are one run.
    const bool akin = compare_attempts();
    const bool both_hold = !found_.local.entries.empty() && (!uuids.empty() || !records_.empty());
    if ((!ours || uuids.empty()) && both_hold && !akin) refuse(another);
    check_not_forked();
    if (!options_.adopt || uuids.empty()) return;
    note_claims_seen();

    const auto& entries = found_.local.entries;
    const bool ahead = !entries.empty() && entries.rbegin()->first.attempt > found_.newest_attempt;
    if (!ours) {
      publish_file(disk_, paths::kRun,
                   theirs.value_or(RunFile{context_.run_id, found_.uuid, wall_seconds()}).serialize());
      disk_.sync_directory("..");
    } else if (theirs && !found_.newest_claims.empty() && !found_.is_ours && !ahead) {
      theirs->write(disk_);
    }
  }

  void take_notes() {
    for (const CheckpointId& id : new_pins_) {
      if (!found_.catalog.whole.contains(id) && last_.damaged.contains(id)) continue;
      set_mark(disk_, id, kPinMark, true);
      if (const auto local = found_.local.entries.find(id); local != found_.local.entries.end())
        local->second.marks.pinned = true;
    }
    found_.catalog.write(disk_);
    const auto record_of = [this](const std::string& name) {
      const auto id = CheckpointId::parse(name);
      return id && records_.contains(*id) ? id : std::nullopt;
    };
    for (const std::string& name : noted_subjects(disk_, kDroppedNote)) {
      const auto id = record_of(name);
      // A pin that was set later, on either side, cancels the note.
      if (!id || read_marks(disk_, *id).pinned) {
        set_note(disk_, name, kDroppedNote, false);
        continue;
      }
      found_.dropped.insert(*id);
      found_.broken.erase(*id);
    }
    for (const std::string& name : noted_damaged_) {
      if (!record_of(name)) set_note(disk_, name, kDamagedNote, false);
    }
    found_.catalog.apply_local_notes(disk_);
  }

  Context& context_;
  Disk& disk_;
  const SurveyOptions& options_;
  Staging staging_;
  Catalog last_;
  Survey found_;
  std::vector<Claim> claims_;                      // newest first
  std::map<CheckpointId, std::uint64_t> records_;  // their sizes
  std::map<std::uint32_t, std::uint64_t> nonces_;  // of the attempts that have checkpoints there
  std::set<std::string> noted_damaged_;
  std::vector<CheckpointId> new_pins_;
};

}  // namespace

HeartbeatLock::HeartbeatLock(Disk& disk, const char* path, double timeout_s, Monitor& monitor) {
  const std::string sign = cat(path, ".beat");
  while (!lock_) {
    const auto before = read_file(disk, sign, kKiB);
    try {
      lock_ = lock_on_all_nodes(disk, path, 2 * timeout_s, [&monitor] { monitor.beat(false); });
    } catch (const Error& error) {
      if (error.code() != ErrorCode::busy || read_file(disk, sign, kKiB) == before) throw;
    }
  }
  shown_at_s_ = monotonic_seconds();
  // It signals at least once a second, since a waiter's timeout may be shorter than this one.
  listener_.emplace(monitor, [this, &disk, sign, period_s = std::min(1.0, timeout_s / 2)] {
    if (monotonic_seconds() - shown_at_s_ < period_s) return;
    shown_at_s_ = monotonic_seconds();
    try {
      replace_hint(disk, sign, format_hex(random_u64()));
    } catch (const SystemError&) {
      return;  // a full disk must not end an upload
    }
  });
}

Context::Context(std::shared_ptr<Disk> run_disk, int directory, const Options& chosen, const std::string& id,
                 std::uint32_t umask, Monitor& work_monitor)
    : disk(std::move(run_disk)),
      options(chosen),
      run_id(id),
      monitor(work_monitor),
      rclone(chosen, id, directory, umask, work_monitor) {
  check_run_id(run_id);
}

HeartbeatLock Context::lock(const char* path) {
  if (disk->is_deleted())
    throw Refusal(ErrorCode::not_found, cat("the run in ", in_quotes(disk->root()), " was deleted"));
  disk->make_directory(paths::kRemote);
  return {*disk, path, options.timeout_s, monitor};
}

std::string Claim::path() const {
  return cat(kClaims, attempt_name(attempt), '.', format_hex(nonce), '.', uuid);
}

std::optional<Claim> Claim::parse(std::string_view path) {
  if (!path.starts_with(kClaims)) return std::nullopt;
  Claim claim;
  const char* at = std::from_chars(path.begin() + kClaims.size(), path.end(), claim.attempt).ptr;
  if (at != path.end()) at = std::from_chars(at + 1, path.end(), claim.nonce, 16).ptr;
  if (at != path.end()) claim.uuid.assign(at + 1, path.end());
  const bool is_uuid =
      !claim.uuid.empty() && claim.uuid.find_first_not_of("0123456789abcdef-") == std::string::npos;
  return is_uuid && claim.path() == path ? std::optional(claim) : std::nullopt;
}

std::optional<CheckpointFile> checkpoint_file_at(std::string_view path) {
  const std::string_view directory = path.substr(0, path.find('/'));
  if ((directory != paths::kCheckpoints && directory != paths::kMarks) || directory == path)
    return std::nullopt;
  path.remove_prefix(directory.size() + 1);
  const std::string_view name = path.substr(0, path.find(directory == paths::kMarks ? '.' : '/'));
  const auto id = CheckpointId::parse(name);
  if (!id || id->name() != name || name == path) return std::nullopt;
  return CheckpointFile{*id, std::string(path.substr(name.size() + 1))};
}

std::string pack_at(std::string_view path) {
  const std::string_view name = path.substr(path.rfind('/') + 1);
  return path == paths::pack(name) && pack_owner(name) ? std::string(name) : "";
}

bool Survey::has(const std::string& path, std::uint64_t size_bytes) const {
  const auto file = files.find(path);
  return file != files.end() && file->second == size_bytes;
}

Survey survey(Context& context, const SurveyOptions& options) {
  // One at a time, so that an older listing never replaces a newer one in the catalog.
  const auto lock = context.lock(paths::kCatalogLock);
  for (int listings = 0; listings < kMostListings; ++listings) {
    if (auto found = Surveyor(context, options).run()) return std::move(*found);
  }
  fail(ErrorCode::io, context.rclone.label(), " lists files that cannot be fetched from it");
}

}  // namespace ckptd::remote
