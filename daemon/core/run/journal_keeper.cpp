#include "daemon/core/run/journal_keeper.hpp"

namespace ckptd {
namespace {

constexpr double kLeadersJournal_s = 2;
constexpr int kMostLogReads = 3;

Journal journal_so_far(Disk& disk, std::uint32_t attempt, std::uint32_t rank, std::uint64_t nonce) {
  try {
    if (auto found = Journal::read(disk, attempt, rank); found && found->nonce == nonce) return *found;
  } catch (const CorruptCheckpoint&) {
    return {nonce};  // a power cut may leave it so
  }
  return {nonce};
}

}  // namespace

void JournalKeeper::on_commit(const SnapshotHeader& header, const Journal::Writes& commit) {
  if (target_.is_copy()) return;
  News& news = news_[header.id.attempt];
  news.nonce = header.nonce;
  news.writes.raw_bytes += commit.raw_bytes;
  news.writes.written_bytes += commit.written_bytes;
  news.writes.write_s += commit.write_s;
  news.writes.commits.insert(news.writes.commits.end(), commit.commits.begin(), commit.commits.end());
}

void JournalKeeper::read_log() {
  if (!trainer_.is_open()) return;
  const ControlPage& page = trainer_.control();
  if (page.log_version == read_version_) return;
  // A trainer that dies while it notes leaves the version odd, so the last try counts in any case.
  auto log = std::make_shared<StepLog>();
  for (int reads = 0; reads < kMostLogReads; ++reads) {
    read_version_ = page.log_version;
    *log = page.log;
    if (read_version_ % 2 == 0 && page.log_version == read_version_) break;
  }
  const protocol::AttemptKey& attempt = trainer_.attempt();
  if (log->totals.attempt != attempt.number || (log->totals.first_step < 0 && log->event_count == 0)) return;
  news_[attempt.number].nonce = attempt.nonce;
  news_[attempt.number].log = std::move(log);
}

void JournalKeeper::advance(bool exiting) {
  const double period_s = target_.duties.leads_job ? kLeadersJournal_s : kLeaseRenewal_s;
  const bool is_due =
      exiting ? !news_.empty() : queued_ == 0 && services_.now_s() - written_at_s_ >= period_s;
  if (is_due || !trainer_.is_open()) write_now();
}

void JournalKeeper::write_now() {
  if (!trainer_.is_open()) read_version_ = 0;  // the next trainer gets a new page
  read_log();
  if (news_.empty()) return;
  written_at_s_ = services_.now_s();
  ++queued_;
  lease_.queue(
      [news = std::exchange(news_, {}), disk = target_.disk, rank = target_.rank,
       rank_in_job = target_.rank_in_job()] {
        for (const auto& [attempt, item] : news) {
          Journal journal = journal_so_far(*disk, attempt, rank, item.nonce);
          journal.rank_in_job = rank_in_job;
          if (item.log) journal.take_from(*item.log, rank == 0);
          journal.writes.add(item.writes);
          journal.write(*disk, attempt, rank);
        }
      },
      // The lease and the checkpoints report a disk that fails.
      [this](const std::exception_ptr&) { --queued_; });
}

}  // namespace ckptd
