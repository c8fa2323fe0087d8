#include "daemon/core/commit/request_listener.hpp"

#include <algorithm>

#include "store/format/files.hpp"

namespace ckptd {
namespace {

constexpr double kPollPeriod_s = 0.5;

}  // namespace

bool RequestListener::owe(const PersistRequest& call) {
  const auto snapshots = ring_.snapshots();
  return std::any_of(snapshots.begin(), snapshots.end(), [&call](const SlotView& view) {
    const auto header = view.slot->header(view.state.sequence);
    return header && header->id == call.id &&
           view.slot->owe(view.state.sequence, call.terms.cause, call.terms.protect);
  });
}

void RequestListener::poll(const std::shared_ptr<Disk>& disk, std::uint32_t rank,
                           const std::set<std::uint32_t>& attempts,
                           std::function<bool(const CheckpointId&)> is_past) {
  if (attempts.empty() || is_working() || services_.now_s() - polled_at_s_ < kPollPeriod_s) return;
  polled_at_s_ = services_.now_s();
  auto calls = std::make_shared<std::vector<PersistRequest>>();
  const auto read = [disk, attempts, calls] {
    for (const std::uint32_t attempt : attempts) {
      for (const PersistRequest& call : read_persist_requests(*disk, attempt)) calls->push_back(call);
    }
  };
  strand_.push(
      read, [this, disk, rank, calls, is_past = std::move(is_past)](const std::exception_ptr& error) {
        if (error) return;
        const auto known = std::exchange(answered_, {});
        for (const PersistRequest& call : *calls) {
          if (std::find(known.begin(), known.end(), call) == known.end()) {
            const bool past = is_past(call.id);  // first, since the trainer may publish it at any time
            if (!owe(call)) {
              if (!past) continue;
              strand_.push(
                  [disk, rank, id = call.id] {
                    if (!disk->exists(paths::manifest(id, rank))) give_up(*disk, id);
                  },
                  [this, call](const std::exception_ptr& failed) {
                    if (failed) std::erase(answered_, call);
                  });
            }
          }
          answered_.push_back(call);
        }
      });
}

}  // namespace ckptd
