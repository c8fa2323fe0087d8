// Commits the snapshots of several ranks through the directory that they share (store/commit/joint.hpp).
//
// A snapshot takes several writes, with waits for other ranks in between. During a wait the committer polls
// the directory, so that waiting takes none of the daemon's concurrent writes and holds up no other snapshot.
// Of a daemon's ranks, only the leader and one other poll often. The rest do so seldom, or when those have
// news.

#include <algorithm>
#include <map>
#include <vector>

#include "common/os/assert.hpp"
#include "daemon/core/base/strand.hpp"
#include "daemon/core/commit/committer.hpp"
#include "daemon/core/commit/joint_write.hpp"
#include "daemon/core/commit/request_listener.hpp"
#include "store/commit/part.hpp"
#include "store/format/attempt.hpp"

namespace ckptd {
namespace {

constexpr double kShortestPause_s = 0.002;
constexpr double kLongestPause_s = 0.2;
// The ranks that poll seldom take turns at about this pace, but each polls often enough to see progress
// before it would call the others stalled.
constexpr double kSeldomTurn_s = 0.02;
constexpr double kLongestSeldomPause_s = kSilence_s / 3;
// How long an exiting daemon waits after it has delivered its part. The last rank to deliver commits, so
// staying only serves to report that.
constexpr double kLinger_s = 5;
// The same for a daemon that is to upload the checkpoint. The other ranks' progress shows only when they
// renew their leases.
constexpr double kLingerToUpload_s = 3 * kLeaseRenewal_s;

constexpr bool is_joint_job(std::uint32_t world_size) { return world_size > 1; }

CommitResult write_jointly(JointWrite& joint, const JointWrite::Situation& situation,
                           const WriteContext& write) {
  const CommitState state = joint.advance(situation, write.source, write.target, write.pacer);
  if (state == CommitState::given_up) write.deleter.note_given_up();
  if (state != CommitState::committed)
    return {.state = state, .why_given_up = joint.why_given_up(), .is_lost = joint.is_lost()};
  const auto committed = joint.read_committed();
  if (!committed) return {CommitState::removed};
  Entry entry{committed->summary, {}};
  raise_terms(*write.target.disk, entry, situation.terms);
  write.deleter.apply_retention();
  return CommitResult::committed(entry);
}

class JointCommitter final : public Committer {
 public:
  explicit JointCommitter(const CommitterContext& context)
      : context_(context), requests_(context), poller_(context.services) {}

  [[nodiscard]] std::optional<Priority> priority(const SlotState& snapshot) const override {
    if (find_waiting(snapshot.sequence) != nullptr) return std::nullopt;
    // The first write makes the offer, without which no rank can go on.
    return Priority{.blocks_other_ranks = !pending_.contains(snapshot.sequence),
                    .replaceable = is_replaceable(snapshot.cause, snapshot.protect)};
  }

  CommitWork prepare_write(const SlotState& snapshot, const SnapshotHeader& header) override {
    Pending& pending = pending_[snapshot.sequence];
    if (!pending.write) {
      pending.sibling = std::make_unique<Sibling>(*context_.services.siblings, header, [this, &pending] {
        pending.has_news = true;
        context_.services.advance_soon();
      });
      pending.write = std::make_shared<JointWrite>(context_.target.disk, header, pending.sibling->cache());
      pending.header = header;
    }
    pending.has_news = false;
    CKPTD_ASSERT(pending.stage == Stage::writable);
    return [joint = pending.write, situation = situation_of(snapshot)](const WriteContext& write) {
      return write_jointly(*joint, situation, write);
    };
  }

  void on_waiting(std::uint64_t sequence) override {
    Pending& pending = pending_.at(sequence);
    CKPTD_ASSERT(pending.stage == Stage::writable);
    pending.stage = Stage::waiting;
    pending.progress_at_s = pending.polled_at_s = now_s();
    refresh(pending);
  }

  void forget(std::uint64_t sequence) override {
    const auto found = pending_.find(sequence);
    if (found == pending_.end()) return;
    found->second.sibling->announce(Sibling::News::decided);
    pending_.erase(found);
  }

  void advance(bool exiting) override {
    if (!exiting) {
      auto attempts = awaited_attempts();
      if (context_.trainer.is_open() && is_joint_job(context_.target.world_size))
        attempts.insert(context_.trainer.attempt().number);
      requests_.poll(attempts);
    }
    poll_waiting(exiting);
  }

  [[nodiscard]] bool is_working() const override { return poller_.is_working() || requests_.is_working(); }

  [[nodiscard]] bool is_left_to_others(std::uint64_t sequence) const override {
    const Pending* pending = find_waiting(sequence);
    return pending != nullptr && pending->delivered &&
           now_s() - pending->progress_at_s > (context_.exit.uploads_commit ? kLingerToUpload_s : kLinger_s);
  }

  [[nodiscard]] bool is_stalled(std::uint64_t sequence) const override {
    const Pending* pending = find_waiting(sequence);
    return pending != nullptr && now_s() - pending->progress_at_s > kSilence_s;
  }

  [[nodiscard]] std::set<std::uint32_t> awaited_attempts() const override {
    std::set<std::uint32_t> attempts;
    for (const auto& [slot, state] : context_.ring.snapshots()) {
      const auto header = state.owed ? slot->header(state.sequence) : std::nullopt;
      if (header && is_joint_job(header->world_size)) attempts.insert(header->id.attempt);
    }
    return attempts;
  }

  [[nodiscard]] std::uint64_t others_progress() const override { return others_progress_; }

 private:
  // It also says who may use the JointWrite, which is for one thread at a time.
  enum class Stage : std::uint8_t {
    writable,  // a write is under way, or has something to do
    waiting,   // for other ranks, until a poll finds something to do
  };
  // An owed snapshot, from its first write on.
  struct Pending {
    std::shared_ptr<JointWrite> write;
    SnapshotHeader header;
    Stage stage = Stage::writable;
    // What `write` knew after its last piece of background work.
    bool assigned = false;
    bool delivered = false;
    double progress_at_s = 0;  // when this rank, or the one that it waits for, last advanced
    double polled_at_s = 0;
    bool has_news = false;  // from a sibling, since the last poll or write began
    std::unique_ptr<Sibling> sibling;
  };
  struct Poll {
    std::uint64_t sequence;
    std::shared_ptr<JointWrite> write;
    JointWrite::Situation situation;
    bool has_work =
        true;  // stays so if the poll fails: the write then meets the same failure, and reports it
  };

  [[nodiscard]] double now_s() const { return context_.services.now_s(); }

  [[nodiscard]] const Pending* find_waiting(std::uint64_t sequence) const {
    const auto found = pending_.find(sequence);
    return found != pending_.end() && found->second.stage == Stage::waiting ? &found->second : nullptr;
  }

  [[nodiscard]] bool is_assigned(std::uint64_t sequence) const {
    const auto found = pending_.find(sequence);
    return found != pending_.end() && found->second.assigned;
  }

  void refresh(Pending& pending) {
    pending.assigned = pending.write->is_assigned();
    pending.delivered = pending.write->has_delivered();
    if (pending.assigned) pending.sibling->announce(Sibling::News::assigned);
    if (pending.stage != Stage::waiting) pending.sibling->stop_watching();
    if (!pending.write->take_progress()) return;
    pending.progress_at_s = now_s();
    ++others_progress_;
  }

  [[nodiscard]] JointWrite::Situation situation_of(const SlotState& snapshot) const {
    const TrainerLink& trainer = context_.trainer;
    const std::uint64_t sequence = snapshot.sequence;
    JointWrite::Situation situation{{snapshot.cause, snapshot.protect}, now_s(), context_.services.wall_s()};
    situation.trainer_is_here =
        trainer.is_open() && pending_.at(sequence).header.id.attempt == trainer.attempt().number;
    situation.leaving = sequence <= context_.exit.owed_up_to;
    situation.another_goes_first =
        std::any_of(pending_.begin(), pending_.end(),
                    [sequence](const auto& item) { return item.first != sequence && item.second.assigned; });
    for (const auto& [slot, other] : context_.ring.snapshots()) {
      if (other.sequence < sequence && other.owed && !is_replaceable(other.cause, other.protect))
        situation.another_goes_first = true;
      if (other.sequence <= sequence) continue;
      if (other.owed) situation.newer_pending = true;
      if (other.durable || is_assigned(other.sequence)) situation.newer_whole = true;
    }
    return situation;
  }

  // How long to sleep before the next poll. Empty when none is due.
  std::optional<double> pause_before_poll(Pending& pending) const {
    if (std::exchange(pending.has_news, false)) return 0;
    // The longer nothing has happened, the longer it pauses.
    if (pending.header.rank == JointWrite::kLeader || pending.sibling->try_to_watch())
      return std::clamp((now_s() - pending.progress_at_s) / 8, kShortestPause_s, kLongestPause_s);
    const double period_s = std::min({kSeldomTurn_s * static_cast<double>(pending.sibling->count()),
                                      kLongestSeldomPause_s, context_.target.config.client.timeout_s / 8});
    return now_s() - pending.polled_at_s >= period_s ? std::optional(0.0) : std::nullopt;
  }

  void poll_waiting(bool exiting) {
    if (poller_.is_working() || pending_.empty()) return;
    const auto polls = std::make_shared<std::vector<Poll>>();
    double pause_s = kLongestPause_s;
    for (auto& [sequence, pending] : pending_) {
      if (pending.stage != Stage::waiting || (exiting && is_left_to_others(sequence))) {
        pending.sibling->stop_watching();
        continue;
      }
      const auto due_in_s = pause_before_poll(pending);
      if (!due_in_s) continue;
      pending.polled_at_s = now_s();
      for (const SlotView& view : context_.ring.snapshots()) {
        if (view.state.holds(sequence) && view.state.owed)
          polls->push_back({sequence, pending.write, situation_of(view.state)});
      }
      pause_s = std::min(pause_s, *due_in_s);
    }
    if (polls->empty()) return;
    poller_.push(
        [polls, pause_s, sleep_s = context_.services.sleep_s] {
          sleep_s(pause_s);
          for (Poll& poll : *polls) poll.has_work = poll.write->has_work(poll.situation);
        },
        [this, polls](const std::exception_ptr&) {
          for (const Poll& poll : *polls) {
            const auto found = pending_.find(poll.sequence);
            if (found == pending_.end() || found->second.write != poll.write) continue;
            found->second.stage = poll.has_work ? Stage::writable : Stage::waiting;
            refresh(found->second);
          }
        });
  }

  CommitterContext context_;
  std::map<std::uint64_t, Pending> pending_;  // by sequence number
  std::uint64_t others_progress_ = 0;
  RequestListener requests_;
  Strand poller_;
};

}  // namespace

CommitterKind joint_committer_kind() {
  return {
      .applies = [](const Config&, std::uint32_t world_size) { return is_joint_job(world_size); },
      .duties =
          [](const protocol::Open& request) {
            const bool leads = request.rank == JointWrite::kLeader;
            return Duties{.leads_job = leads, .maintains_directory = leads};
          },
      .make = [](const CommitterContext& context) -> std::unique_ptr<Committer> {
        return std::make_unique<JointCommitter>(context);
      },
  };
}

}  // namespace ckptd
