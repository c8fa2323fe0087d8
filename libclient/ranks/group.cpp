#include "libclient/ranks/group.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <thread>

#include "common/ipc/protocol.hpp"
#include "common/os/limits.hpp"
#include "common/os/mutex.hpp"
#include "common/os/system.hpp"
#include "common/state/boxes.hpp"
#include "libclient/session/deadline.hpp"

namespace ckptd {
namespace {

constexpr double kLongWaitFactor = 15;
constexpr std::int64_t kNothing = INT64_MIN;  // any value is its own maximum with this
constexpr std::uint64_t kGatherBytes = 4 * kMiB;

}  // namespace

Group::Round::Round(const AllReduceMax& start, Values values)
    : values_(std::make_unique<Values>(std::move(values))), is_done_(start ? start(*values_) : nullptr) {}

Group::Round::~Round() {
  if (!is_done_ || !values_) return;
  // The caller's library may still write there, for as long as the process lives.
  static Mutex mutex;
  // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): going on would free memory that is in use
  static auto& abandoned = *new std::vector<std::unique_ptr<Values>>;
  const Lock lock(mutex);
  abandoned.push_back(std::move(values_));
}

Group::Group(std::uint32_t rank, std::uint32_t size, AllReduceMax all_reduce_max,
             std::function<void()> on_wait, std::optional<double> job_timeout_s)
    : rank_(rank),
      size_(size),
      all_reduce_max_(std::move(all_reduce_max)),
      on_wait_(std::move(on_wait)),
      job_timeout_s_(job_timeout_s) {
  if (rank >= size || size > limits::kRanks)
    fail(ErrorCode::invalid_argument, "there is no rank ", rank, " in a job of ", size);
  if (size == 1 || all_reduce_max_) return;
  fail(ErrorCode::invalid_argument, "this is rank ", rank, " of ", size,
       ", and it has no way to reach the others. In Python, initialise torch.distributed or jax.distributed "
       "first, or pass `group`; elsewhere, set `all_reduce_max`. To save from this rank alone, pass a "
       "world_size of 1");
}

Group::Values Group::finish(Round& round, double limit_s) const {
  constexpr std::chrono::microseconds kLongestPause(2000);
  const auto explain = [this] {
    const std::string missing = name_missing_rank ? name_missing_rank() : "";
    return missing.empty() ? "Every rank must make the same calls. If one is only slow, raise ring.timeout "
                             "and the job's own timeout"
                           : missing;
  };
  Deadline deadline({std::min(limit_s, job_timeout_s_.value_or(limit_s)), {}, on_wait_, explain});
  for (std::chrono::microseconds pause(20); round.is_done_ && !round.is_done_();
       pause = std::min(2 * pause, kLongestPause)) {
    deadline.check(progress ? progress() : 0, "the other ranks to make the same call");
    std::this_thread::sleep_for(pause);
  }
  round.is_done_ = nullptr;
  return *round.values_;
}

bool Group::ends_soon(Round& round) {
  constexpr double kMoment_s = 2;
  for (const double start_s = monotonic_seconds(); round.is_done_ && !round.is_done_();
       sleep_seconds(0.002)) {
    if (monotonic_seconds() - start_s > kMoment_s) return false;
  }
  round.is_done_ = nullptr;
  return true;
}

double Group::long_timeout_s() const {
  return std::min(kLongWaitFactor * timeout_s, job_timeout_s_.value_or(INFINITY));
}

Group::Values Group::max(Values values) const {
  if (values.empty()) return values;
  Round round = start(std::move(values));
  return finish(round, long_timeout_s());
}

std::string Group::broadcast(const std::string& text, std::uint32_t root) const {
  const auto size = static_cast<std::size_t>(max({static_cast<std::int64_t>(text.size())})[0]);
  if (size == 0) return {};
  Values words(round_up(size, 8) / 8, kNothing);
  if (rank_ == root) std::memcpy(words.data(), text.data(), size);
  words = max(std::move(words));
  return {reinterpret_cast<const char*>(words.data()), size};
}

// The reduction that ends `together` is repeated for as long as any rank answers that it is still at work.
class Group::Heartbeat {
 public:
  static inline thread_local Heartbeat* current = nullptr;

  explicit Heartbeat(const Group& group) : group_(group), outer_(std::exchange(current, this)) {}
  Heartbeat(const Heartbeat&) = delete;
  Heartbeat& operator=(const Heartbeat&) = delete;
  ~Heartbeat() { current = outer_; }

  void beat() {
    const double period_s = std::min(1.0, group_.long_timeout_s() / 4);
    if (monotonic_seconds() - beat_at_s_ < period_s || (round_ && round_->is_done_ && !round_->is_done_()))
      return;
    if (round_) round_->is_done_ = nullptr;
    round_.emplace(group_.start({1, kNothing}));
    beat_at_s_ = monotonic_seconds();
  }

  // Waits until every rank's work is over, and returns the greatest of their values.
  std::int64_t end(std::int64_t value) {
    current = nullptr;
    if (round_) group_.finish(*round_, group_.long_timeout_s());
    while (true) {
      if (const Values all = group_.max({0, value}); all[0] == 0) return all[1];
    }
  }

 private:
  const Group& group_;
  Heartbeat* outer_;
  double beat_at_s_ = monotonic_seconds();
  std::optional<Round> round_;
};

void Group::keep_alive() {
  if (Heartbeat::current != nullptr) Heartbeat::current->beat();
}

void Group::together(const std::function<void()>& work) const {
  if (size_ == 1) return work();
  std::exception_ptr error;
  Heartbeat heartbeat(*this);
  try {
    work();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  const std::int64_t first = -heartbeat.end(-static_cast<std::int64_t>(error ? rank_ : size_));
  if (first == size_) return;
  const auto failure =
      share(error ? protocol::failure_from(error) : protocol::Failure{}, static_cast<std::uint32_t>(first));
  if (error) std::rethrow_exception(error);
  fail(failure.code, "on rank ", first, ": ", failure.message);
}

void Group::gather(const Tensor& local, const Tensor& whole) const {
  if (local.memory != Memory::host)
    fail(ErrorCode::invalid_argument, "only host memory can be gathered. Copy the shard there first");
  // Each byte takes a word of its own only when elements are that small.
  const std::size_t word_bytes = std::min<std::size_t>(dtype_size(whole.dtype), 4);
  const Strided out(whole, {});
  std::uint64_t done = 0;
  for_each_slab(whole.dtype, box_of(whole), kGatherBytes, [&](const Box& slab) {
    const auto as_slab = [&] {
      return shard(Tensor::zeros(whole.dtype, slab.shape), whole.shape, slab.offset);
    };
    const Tensor values = as_slab();
    const Tensor held = as_slab();
    if (const auto common = intersect(slab, box_of(local))) {
      std::vector<std::byte> bytes(common->volume() * dtype_size(whole.dtype));
      Strided(view_of_box(local, *common), {})
          .gather(static_cast<std::byte*>(view_of_box(local, *common).data), 0, bytes);
      for (const Tensor& tensor : {view_of_box(values, *common), view_of_box(held, *common)}) {
        Strided(tensor, {}).scatter(static_cast<std::byte*>(tensor.data), 0, bytes);
        std::fill(bytes.begin(), bytes.end(), std::byte{1});
      }
    }
    auto* bytes = static_cast<std::byte*>(values.data);
    Values words(values.size_bytes() / word_bytes);
    for (std::size_t i = 0; i < words.size(); ++i) {
      std::memcpy(&words[i], bytes + i * word_bytes, word_bytes);
      if (static_cast<const std::byte*>(held.data)[i * word_bytes] == std::byte{0}) words[i] = kNothing;
    }
    words = max(std::move(words));
    if (std::find(words.begin(), words.end(), kNothing) != words.end())
      fail(ErrorCode::mismatch, "the ranks' shards do not cover all of ", slab.describe());
    for (std::size_t i = 0; i < words.size(); ++i) std::memcpy(bytes + i * word_bytes, &words[i], word_bytes);
    out.scatter(static_cast<std::byte*>(whole.data), done, {bytes, values.size_bytes()});
    done += values.size_bytes();
  });
}

}  // namespace ckptd
