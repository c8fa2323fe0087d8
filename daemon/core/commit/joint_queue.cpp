#include "daemon/core/commit/joint_queue.hpp"

#include <algorithm>

#include "store/format/attempt.hpp"

namespace ckptd {
namespace {

constexpr double kShortestPause_s = 0.002;
constexpr double kLongestPause_s = 0.2;
// A commit needs no rank but the last to deliver, so staying only serves to report it.
constexpr double kLinger_s = 5;
// Their progress shows only when they renew their leases.
constexpr double kLingerToUpload_s = 3 * kLeaseRenewal_s;

}  // namespace

const JointQueue::Item* JointQueue::find(std::uint64_t sequence) const {
  const auto found = items_.find(sequence);
  return found == items_.end() ? nullptr : &found->second;
}

JointQueue::Item& JointQueue::begin_turn(std::uint64_t sequence, const std::shared_ptr<Disk>& disk,
                                         const SnapshotHeader& header) {
  Item& item = items_[sequence];
  if (!item.write) item = {std::make_shared<JointWrite>(disk, header), header};
  return item;
}

void JointQueue::end_turn(std::uint64_t sequence, double took_s) {
  Item& item = items_.at(sequence);
  item.ready = false;
  item.busy_s += took_s;
  item.news_at_s = services_.now_s();
  note(item);
}

void JointQueue::note(Item& item) {
  item.assigned = item.write->is_assigned();
  item.delivered = item.write->has_delivered();
  if (!item.write->take_news()) return;
  item.news_at_s = services_.now_s();
  ++progress_;
}

JointWrite::Situation JointQueue::situation(const SlotState& state) const {
  JointWrite::Situation situation{{state.cause, state.protect}, services_.now_s(), services_.wall_s()};
  situation.trainer_is_here = items_.at(state.sequence).header.id.attempt == live_attempt;
  situation.leaving = state.sequence <= leaving_up_to;
  situation.another_goes_first = std::any_of(items_.begin(), items_.end(), [&](const auto& item) {
    return item.first != state.sequence && item.second.assigned;
  });
  for (const SlotView& view : ring_.snapshots()) {
    const bool must_come = view.state.owed && !is_replaceable(view.state.cause, view.state.protect);
    if (view.state.sequence < state.sequence && must_come) situation.another_goes_first = true;
    if (view.state.sequence <= state.sequence) continue;
    situation.newer_pending = situation.newer_pending || view.state.owed;
    const Item* newer = find(view.state.sequence);
    situation.newer_whole =
        situation.newer_whole || view.state.durable || (newer != nullptr && newer->assigned);
  }
  return situation;
}

bool JointQueue::is_left_to_others(std::uint64_t sequence) const {
  const Item* item = find(sequence);
  return item != nullptr && !item->ready && item->delivered &&
         services_.now_s() - item->news_at_s > (uploads_commit ? kLingerToUpload_s : kLinger_s);
}

bool JointQueue::is_stalled() const {
  const auto views = ring_.snapshots();
  return std::all_of(views.begin(), views.end(), [this](const SlotView& view) {
    const Item* item = find(view.state.sequence);
    return !view.state.owed ||
           (item != nullptr && !item->ready && services_.now_s() - item->news_at_s > kSilence_s);
  });
}

void JointQueue::look(bool exiting) {
  if (looking_ || items_.empty()) return;
  struct Look {
    std::uint64_t sequence;
    std::shared_ptr<JointWrite> write;
    JointWrite::Situation situation;
    bool ready = true;  // also after a failure, which the turn then meets and reports
  };
  auto looks = std::make_shared<std::vector<Look>>();
  double pause_s = kLongestPause_s;
  for (auto& [sequence, item] : items_) {
    if (item.ready || (exiting && is_left_to_others(sequence))) continue;
    for (const SlotView& view : ring_.snapshots()) {
      if (view.state.holds(sequence) && view.state.owed)
        looks->push_back({sequence, item.write, situation(view.state)});
    }
    pause_s = std::clamp((services_.now_s() - item.news_at_s) / 8, kShortestPause_s, pause_s);
  }
  if (looks->empty()) return;
  looking_ = true;
  services_.background(
      [looks, pause_s, sleep_s = services_.sleep_s] {
        sleep_s(pause_s);
        for (Look& look : *looks) look.ready = look.write->is_ready(look.situation);
      },
      [this, looks](const std::exception_ptr&) {
        looking_ = false;
        for (const Look& look : *looks) {
          const auto item = items_.find(look.sequence);
          if (item == items_.end() || item->second.write != look.write) continue;
          item->second.ready = look.ready;
          note(item->second);
        }
      });
}

}  // namespace ckptd
