// The checkpoints on the run's remote. Each node's daemon fetches its ranks' packs, and rank 0's checks them
// and puts the checkpoint into the directory, which then serves it. A restore of some keys fetches only the
// packs that it reads.

#include <algorithm>
#include "common/os/system.hpp"
#include "libclient/peers/peers.hpp"
#include "libclient/restore/outline.hpp"
#include "libclient/restore/run_history.hpp"
#include "libclient/restore/snapshot_source.hpp"
#include "store/format/files.hpp"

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

  void prepare(const CheckpointId& id, Parts parts) override {
    if (!is_sampling_ || parts != Parts::all) return;
    outline_ = Outline::share(
        context_.group,
        context_.group.share(catalog_.whole.contains(id) ? catalog_.whole[id].record.size_of_job() : 0),
        [&](std::uint32_t rank) { return open_part(id, rank)->contents().manifest(); });
  }

  Lookup open(const CheckpointId& id, Parts parts) override {
    if (!is_sampling_) return Finding::absent;
    const Record& record = sampled(id).record();
    const Viewer& viewer = context_.viewer;
    if (parts == Parts::own && record.size_of_job() != viewer.world_size) return Finding::needs_all_parts;
    const auto read = [this, id](std::uint32_t rank, const ReadOptions& options) {
      as_damage([&] { open_part(id, rank)->read(options); });
    };
    std::vector<Part> found;
    if (parts == Parts::all) found = outline_.take_parts(read);
    if (parts == Parts::own)
      found.push_back({.manifest = open_part(id, viewer.rank)->contents().manifest(),
                       .read = std::bind_front(read, viewer.rank)});
    if (found.empty()) return Finding::absent;
    return OpenedSnapshot{Assembly(context_.disk, std::move(found), viewer),
                          record.info(context_.disk.root(), read_marks(context_.disk, id)), viewer,
                          Source::remote};
  }

  // Even a checkpoint that was never uploaded may share its damaged pack with one that was.
  Finding supply(const CheckpointId& id, Finding finding,
                 const std::function<Finding()>& try_again) override {
    const bool damaged = finding == Finding::damaged;
    if (!damaged && !context_.group.any(catalog_.holds(id))) return finding;
    if (!damaged && context_.group.any(catalog_.whole.contains(id))) {
      if (!context_.group.any(!query_.wants_some_keys) && sample(id, try_again)) return Finding::ready;
      if (context_.peers->topology().nodes() > 1) context_.group.together([&] { fetch_packs_of_node(id); });
    }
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
  // A rank whose node cannot reach the remote leaves the fetch to rank 0, as if it had found damage.
  static void as_damage(const std::function<void()>& work) {
    if (const auto failure = failure_in(work)) throw CorruptCheckpoint(failure->message);
  }

  RemoteParts& sampled(const CheckpointId& id) {
    if (!sampled_)
      as_damage([&] { sampled_.emplace(context_.disk, *context_.session, "", id, context_.on_wait); });
    return *sampled_;
  }

  std::shared_ptr<HeldPart> open_part(const CheckpointId& id, std::uint32_t rank) {
    std::shared_ptr<HeldPart>& part = sampled_parts_[rank];
    if (!part) as_damage([&] { part = sampled(id).open(rank); });
    return part;
  }

  // Returns whether that has restored it.
  bool sample(const CheckpointId& id, const std::function<Finding()>& try_again) {
    sampled_parts_.clear();
    sampled_.reset();
    is_sampling_ = true;
    const Finding finding = try_again();
    is_sampling_ = false;
    if (finding == Finding::damaged) query_.faults.pop_back();
    if (finding != Finding::ready) return false;
    // If that has taken all its packs, it may as well be here for later checkpoints to share them.
    const auto is_here = [this](const auto& pack) {
      return context_.disk.exists(paths::pack(pack.first)) ||
             context_.disk.exists(cat(paths::kIncoming, '/', paths::pack(pack.first)));
    };
    if (context_.group.any(context_.group.rank() == 0 &&
                           std::ranges::all_of(sampled(id).record().packs, is_here)))
      static_cast<void>(fetch(id));
    return true;
  }

  // What fails here, rank 0's daemon fetches.
  void fetch_packs_of_node(const CheckpointId& id) const {
    const Topology& topology = context_.peers->topology();
    if (!topology.leads_node()) return;
    failure_in([&] {
      const Catalog catalog = read_catalog(context_.disk);
      RemoteFolder::Paths packs;
      for (const auto& [name, size_bytes] :
           catalog.whole.contains(id) ? catalog.whole.at(id).record.packs : decltype(Record::packs)()) {
        if (topology.node_of(pack_writer(name) % context_.group.size()) == topology.own_node() &&
            context_.disk.size_of(paths::pack(name)) != size_bytes)
          packs.push_back(paths::pack(name));
      }
      RemoteFolder(context_.disk, *context_.session, "").download(packs, paths::kIncoming);
    });
  }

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
  // For a restore that fetches only what it reads.
  bool is_sampling_ = false;
  std::optional<RemoteParts> sampled_;
  std::map<std::uint32_t, std::shared_ptr<HeldPart>> sampled_parts_;
  Outline outline_;
};

}  // namespace

std::unique_ptr<SnapshotSource> remote_source(SourceQuery& query) {
  return query.context.has_remote && !query.context.peers->own_disks() ? std::make_unique<RemoteSource>(query)
                                                                       : nullptr;
}

}  // namespace ckptd
