#include "tests/simulation/peer_cluster.hpp"

#include <algorithm>

#include "daemon/core/base/log.hpp"
#include "store/disk/view.hpp"
#include "store/format/shares.hpp"
#include "store/history/verify.hpp"

namespace ckptd::test {
namespace {

constexpr std::int64_t kStepsPerSchedule = 1000;
// How long the job's own collectives take to notice a link that is cut.
constexpr double kJobTimeout_s = 3;

}  // namespace

PeerCluster::PeerCluster(std::uint64_t seed, Setup setup)
    : Machines(seed, kNodes), setup_(setup), volumes_(kNodes) {
  model_.is_data_parallel = setup.copies == 0;
  for (std::size_t node = 0; node < kNodes; ++node) add_volume(node);
  for (std::size_t node = 0; node < kNodes; ++node) start_daemon(node);
}

PeerCluster::~PeerCluster() {
  intercept = nullptr;
  for (const auto& volume : volumes_) volume->cut_power();
  kill_trainers();
  daemons_.clear();
}

void PeerCluster::add_volume(std::size_t node) {
  volumes_[node] = std::make_shared<Volume>(random_());
  volumes_[node]->intercept = [this, node](const Volume::Operation& operation) {
    const auto fault = intercept && !is_struck_ ? intercept() : std::nullopt;
    if (!fault) return 0;
    const auto daemon = std::ranges::find_if(
        daemons_, [&](const auto& each) { return each->process.get() == &operation.process; });
    const std::size_t at = !setup_.shares_disk        ? node
                           : daemon != daemons_.end() ? daemon - daemons_.begin()
                                                      : 0;
    strike(*fault, random_() % 3 == 0 ? random_() % kNodes : at);
    return *fault != Fault::failed_operation ? 0 : random_() % 2 == 0 ? ENOSPC : EIO;
  };
}

Mail::Fate PeerCluster::on_message(std::uint32_t from, std::uint32_t to) {
  if (is_struck_ || std::max(from, to) >= ranks_.size()) return Mail::Fate::hangs;
  const auto fault = intercept ? intercept() : std::nullopt;
  if (fault) strike(*fault, ranks_[random_() % 2 == 0 ? from : to]->node);
  if (is_struck_ || cut_node_ == ranks_[from]->node || cut_node_ == ranks_[to]->node)
    return Mail::Fate::hangs;
  if (fault != Fault::failed_operation) return Mail::Fate::arrives;
  // The ranks that wait for those two hear nothing more, until the job is ended.
  cut_at_s_ = now_s_;
  cut_node_ = kNodes;
  return random_() % 2 == 0 ? Mail::Fate::fails : Mail::Fate::is_garbled;
}

Config PeerCluster::config_of(std::size_t /*node*/) const {
  Config config;
  config.slots = setup_.slots;
  config.retention.keep_last = Model::kKeepLast;
  config.client.schedule.stages = {{kStepsPerSchedule}};
  config.client.peers = {setup_.copies, 0, setup_.shares_disk};
  config.client.timeout_s = kStuckAfter_s;
  config.interval.mode = IntervalConfig::Mode::off;
  config.write.threads = 1;
  return config;
}

void PeerCluster::on_step() {
  if (cut_node_ && now_s_ - cut_at_s_ > kJobTimeout_s) is_struck_ = true;
}

void PeerCluster::strike(Fault fault, std::size_t node) {
  log::info("fault ", static_cast<int>(fault), " strikes node ", node);
  const bool cuts_power = fault == Fault::power_cut || fault == Fault::power_cut_and_lost_disk;
  const bool loses_node = fault == Fault::lost_node || fault == Fault::power_cut_and_lost_disk;
  has_failed_operation_ =
      has_failed_operation_ || fault == Fault::failed_operation || fault == Fault::killed_daemon;
  crashes_ += fault == Fault::failed_operation || fault == Fault::cut_link ? 0 : 1;
  if (fault == Fault::cut_link && !cut_node_) std::tie(cut_node_, cut_at_s_) = std::tie(node, now_s_);
  if (cuts_power || loses_node || fault == Fault::killed_daemon) {
    daemons_[node]->process->dead = true;
    weaken_promises(loses_node, cuts_power);
  }
  for (std::size_t each = 0; each < kNodes; ++each) {
    if (cuts_power || (loses_node && each == node && !setup_.shares_disk)) volumes_[each]->cut_power();
  }
  if (loses_node && !setup_.shares_disk) blank_nodes_.insert(node);
  is_struck_ = is_struck_ || cuts_power || loses_node || fault == Fault::killed_trainers;
}

void PeerCluster::weaken_promises(bool loses_disk, bool loses_all_memory) {
  std::erase_if(promises_, [&](Promise& promise) {
    if (promise.is_durable && (!loses_disk || setup_.shares_disk)) return false;
    return (!promise.is_durable && loses_all_memory) || promise.losses-- == 0;
  });
}

void PeerCluster::recover() {
  kill_trainers();
  for (const std::size_t node : std::exchange(blank_nodes_, {})) {
    lost_volumes_.push_back(volumes_[node]);
    add_volume(node);
  }
  for (std::size_t node = 0; node < kNodes; ++node) {
    if (daemons_[node]->process->dead) start_daemon(node);
  }
  lost_volumes_.clear();
  is_struck_ = false;
  cut_node_.reset();
}

std::uint32_t PeerCluster::copies() const {
  return std::min<std::uint32_t>(std::max(setup_.copies, 1U), used_nodes_.size() - 1);
}

// A job that cannot know of the latest attempt begins a history of its own, and nothing could tell which of
// the two is the newer. So the nodes that know better never come back.
void PeerCluster::lose_nodes_ahead_of(const std::vector<std::size_t>& nodes) {
  const auto newest_on = [this](std::size_t node) {
    return newest_attempt_of_node(*volume_of(node).mount());
  };
  std::uint32_t known = 0;
  for (const std::size_t node : nodes) known = std::max(known, newest_on(node));
  for (std::size_t node = 0; node < kNodes; ++node) {
    if (newest_on(node) > known) strike(Fault::lost_node, node);
  }
  recover();
}

void PeerCluster::start_job(const std::vector<std::size_t>& nodes) {
  recover();
  if (!setup_.shares_disk) lose_nodes_ahead_of(nodes);
  // A node that is left out is as good as lost, and may come back with what it had.
  const std::set<std::size_t> used(nodes.begin(), nodes.end());
  for (const std::size_t node : std::exchange(used_nodes_, used)) {
    if (!used.contains(node)) weaken_promises(true, false);
  }
  std::vector<std::optional<Restored>> restored(nodes.size());
  const auto on_warning = [this](const std::string& text) {
    log::info("a client warns: ", text);
    if (text.find("damaged") != std::string::npos && !has_failed_operation_)
      violated("a client warned: ", text);
  };
  bool starts_over = false;
  const auto start = [&](Rank& rank) {
    open(rank, {.fresh = starts_over, .on_warning = on_warning, .transport = mail_->of(rank.number)},
         [](const auto&) {});
    try {
      restored[rank.number] = starts_over ? std::nullopt : rank.client->restore(nullptr, {});
    } catch (const Error& error) {
      starts_over = starts_over || says_state_is_lost(error);
      // The only copy of some part was garbled on its way.
      if (error.code() == ErrorCode::corrupt && has_failed_operation_) fail(ErrorCode::io, error.what());
      throw;
    }
  };
  for (const double start_s = now_s_; has_power(); now_s_ += 1) {
    if (now_s_ - start_s > kStuckAfter_s) violated("the run cannot be opened");
    launch(nodes);
    mail_ = std::make_unique<Mail>(nodes.size());
    mail_->intercept = [this](std::uint32_t from, std::uint32_t to, int, std::size_t) {
      return on_message(from, to);
    };
    has_failed_operation_ = false;
    last_serial_ = 0;
    if (!on_ranks("the run to be opened", start)) continue;
    if (!cut_node_) check_restore(restored);
    step_ = static_cast<std::int64_t>(random_() % 10);
    return;
  }
}

void PeerCluster::check_restore(const std::vector<std::optional<Restored>>& ranks) {
  model_.check_restore(ranks);
  const std::int64_t serial = ranks[0] ? ranks[0]->state.at("serial").as_int() : 0;
  log::info("restored state ", serial);
  for (const Promise& promise : promises_) {
    if (serial < promise.serial)
      violated("state ", promise.serial, " was promised, and the job resumed from ", serial);
  }
  restores_from_peers_ +=
      std::ranges::any_of(ranks, [](const auto& rank) { return rank && rank->source == Source::peer; }) ? 1
                                                                                                        : 0;
}

void PeerCluster::capture(Cause cause) {
  if (!has_job()) return;
  step_ = cause == Cause::scheduled ? ++scheduled_ * kStepsPerSchedule : step_ + 1;
  const auto size = static_cast<std::uint32_t>(ranks_.size());
  last_serial_ = model_.offer(step_, size, true);
  last_is_owed_ = is_regular(cause);
  log::info("saving state ", last_serial_, " as step ", step_);
  // Without copies that were asked for, the step before may have to give way.
  if (setup_.copies == 0 || setup_.slots < 3 || last_is_owed_)
    std::erase_if(promises_, [](const Promise& promise) { return !promise.is_durable; });
  const auto save_on = [&, serial = last_serial_](Rank& rank) {
    if (rank.client
            ->save(step_, model_.state_of(serial, rank.number, size), {.persist = cause == Cause::demanded},
                   {})
            .skipped())
      last_serial_ = 0;
  };
  if (on_ranks("a save", save_on) && cause == Cause::requested)
    tell_daemon(ranks_[random_() % size]->node, protocol::Persist{});
}

void PeerCluster::flush() {
  const bool is_flushed = on_ranks("a flush", [this](Rank& rank) {
    for (int tries = 0; tries < 1000; ++tries) {
      try {
        return rank.client->flush({});
      } catch (const Error&) {
        if (cut_node_) throw;
        last_is_owed_ = false;  // it may have been given up
      }
    }
    violated("a flush keeps failing");
  });
  if (!is_flushed || cut_node_) return;
  const std::uint32_t losses = has_failed_operation_ ? 0 : copies();
  const std::uint32_t disks = setup_.copies == 0 ? 0 : losses;
  // The lost copies of older checkpoints have been made again.
  for (Promise& promise : promises_) {
    if (promise.is_durable && !has_failed_operation_) promise.losses = disks;
  }
  if (last_serial_ == 0) return;
  log::info("state ", last_serial_, " is promised, for ", losses, " losses");
  if (!has_failed_operation_) promises_.push_back({last_serial_, losses, false});
  if (last_is_owed_) promises_.push_back({last_serial_, disks, true});
}

void PeerCluster::close_job(Closing how) {
  const bool is_closed = on_ranks("a close", [how](Rank& rank) { rank.client->close(how); });
  if (is_closed && how == Closing::together && last_serial_ != 0 && !cut_node_)
    promises_.push_back({last_serial_, has_failed_operation_ || setup_.copies == 0 ? 0 : copies(), true});
  if (is_closed && how == Closing::together && !cut_node_ && mail_->pending() > 0)
    violated("a message is left pending");
  kill_trainers();
}

void PeerCluster::idle(std::uint64_t steps) {
  run_until([&steps] { return steps-- == 0; }, "nothing");
}

void PeerCluster::check_has_all_copies() {
  if (setup_.shares_disk) return;
  std::map<CheckpointId, std::map<std::uint32_t, std::uint32_t>> holders;  // by rank
  for (const std::size_t node : used_nodes_) {
    const auto disk = volume_of(node).mount();
    for (const CheckpointId& id : list_checkpoints_of_node(*disk)) {
      const auto parts = StoredParts::find(*disk, id);
      for (const std::uint32_t rank : parts ? parts->ranks().list() : std::vector<std::uint32_t>())
        ++holders[id][rank];
    }
  }
  std::size_t regular = 0;
  for (const CheckpointInfo& info : ranks_[0]->client->history()) {
    regular += info.temporary ? 0 : 1;
    for (const auto& [rank, count] :
         holders[CheckpointId::parse(info.path.filename().string()).value_or(CheckpointId{})]) {
      if (count <= std::min(setup_.copies, copies()))
        violated("the part of rank ", rank, " of step ", info.step, " is on too few disks");
    }
  }
  if (regular == 0 || regular > Model::kKeepLast + 1)
    violated("the history has ", regular, " regular checkpoints");
}

void PeerCluster::check_disks() {
  for (std::size_t node = 0; node < (setup_.shares_disk ? 1 : kNodes); ++node) {
    const auto disk = volume_of(node).mount();
    for (const std::string& name : folders_of_node(*disk)) {
      const Verdict verdict = verify_run(*folder_of(disk, name));
      if (!verdict.other_faults.empty()) violated(verdict.other_faults[0]);
      for (const auto& [id, damage] : verdict.damaged)
        violated(id.name(), " is damaged: ", *damage.faults.begin());
    }
  }
}

}  // namespace ckptd::test
