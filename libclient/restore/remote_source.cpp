// The checkpoints on the run's remote. Rank 0's daemon fetches one into the directory, which then serves it.

#include "common/os/system.hpp"
#include "libclient/restore/run_history.hpp"
#include "libclient/restore/snapshot_source.hpp"

namespace ckptd {
namespace {

struct FetchOutcome {
  bool is_new = false;  // rather than mended
  bool changed = false;
  bool gone = false;  // from the remote, since it was listed
  std::string fault;  // why the remote cannot make it whole
  CKPTD_FIELDS(is_new, changed, gone, fault)
};

class RemoteSource final : public SnapshotSource {
 public:
  explicit RemoteSource(SourceQuery& query) : query_(query), context_(query.context) {}

  void list(Candidates& candidates) override {
    catalog_ = read_catalog(context_.disk);
    for (const auto& [id, fault] : catalog_.damaged) candidates.ids.insert(id);
    for (const auto& [id, entry] : catalog_.whole) {
      if (entry.record.healthy || !query_.wants_healthy) candidates.ids.insert(id);
    }
    if (!query_.wants_best) return;
    candidates.entries = with_remote(std::move(candidates.entries), catalog_);
    candidates.damaged.insert(catalog_.damaged.begin(), catalog_.damaged.end());
  }

  // Even a checkpoint that was never uploaded may share its damaged pack with one that was.
  Finding supply(const CheckpointId& id, Finding finding,
                 const std::function<Finding()>& try_again) override {
    const bool damaged = finding == Finding::damaged;
    if (!damaged && !context_.group.any(catalog_.holds(id))) return finding;
    const FetchOutcome outcome = fetch(id);
    if (outcome.gone) {
      gone_step_ = gone_step_.value_or(id.step);
      return Finding::overtaken;
    }
    std::vector<std::string>& faults = query_.faults;
    if (!outcome.fault.empty()) {
      if (!damaged) faults.push_back(cat("the checkpoint of step ", id.step, " is damaged"));
      faults.back() += (damaged ? "; and " : ": ") + outcome.fault;
      return Finding::damaged;
    }
    if (outcome.is_new) fetched_.insert(id);
    const std::string fault = damaged ? faults.back() : "";
    if (damaged) faults.pop_back();
    finding = try_again();
    // The daemon may have mended it as soon as it heard of the damage.
    if (damaged && (outcome.changed || finding == Finding::ready))
      context_.warn(fault + ". It was mended from the remote");
    return finding == Finding::absent ? Finding::overtaken : finding;
  }

  Source origin(const CheckpointId& id, Source opened_from) override {
    return opened_from == Source::disk && fetched_.contains(id) ? Source::remote : opened_from;
  }

  bool is_empty() override { return catalog_.whole.empty() && catalog_.damaged.empty(); }

  void report_losses() override {
    if (!gone_step_) return;
    fail(ErrorCode::not_found, "the remote of ", in_quotes(context_.disk.root()), " had step ", *gone_step_,
         " when the run was opened, and now has no checkpoint. To start over, open the run again");
  }

 private:
  // The daemon answers about once a second, so no rank waits long in a collective, however long the fetch is.
  [[nodiscard]] FetchOutcome fetch(const CheckpointId& id) const {
    const Group& group = context_.group;
    const protocol::Fetch request{id, random_u64()};
    Deadline deadline = context_.session->deadline();
    std::optional<FetchOutcome> outcome;
    while (!outcome) {
      group.together([&] {
        if (group.rank() == 0) outcome = ask_daemon(request, deadline);
      });
      outcome = group.share(outcome);
    }
    return *outcome;
  }

  // Empty while it is still at work.
  std::optional<FetchOutcome> ask_daemon(const protocol::Fetch& request, Deadline& deadline) const {
    Session& session = *context_.session;
    const std::string what = cat("step ", request.id.step, " to be fetched from the remote");
    try {
      deadline.check(session.control()->progress, what);
      auto answer = session.request(request, what);
      if (std::holds_alternative<protocol::Retry>(answer.body)) return std::nullopt;
      const auto& fetched = answer_of<protocol::Fetched>(answer);
      return FetchOutcome{fetched.is_new, fetched.changed};
    } catch (const CorruptCheckpoint& error) {
      return FetchOutcome{.fault = error.what()};
    } catch (const Error& error) {
      if (error.code() != ErrorCode::not_found) throw;
      session.check();
      return FetchOutcome{.gone = true};
    }
  }

  SourceQuery& query_;
  const RestoreContext& context_;
  Catalog catalog_;  // on rank 0
  std::set<CheckpointId> fetched_;
  std::optional<std::int64_t> gone_step_;
};

}  // namespace

std::unique_ptr<SnapshotSource> remote_source(SourceQuery& query) {
  return query.context.has_remote ? std::make_unique<RemoteSource>(query) : nullptr;
}

}  // namespace ckptd
