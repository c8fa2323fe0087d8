#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ckptd/shards.hpp"
#include "common/os/wire.hpp"

namespace ckptd {

// The ranks of a job, and the few ways in which they talk. Every rank makes the same calls in the same order.
// With one rank they cost nothing.
class Group {
 public:
  using Values = std::vector<std::int64_t>;

  // A reduction that is under way.
  class Round {
   public:
    Round(const AllReduceMax& start, Values values);
    Round(Round&& other) noexcept = default;
    Round& operator=(Round&& other) = delete;
    ~Round();

   private:
    friend class Group;
    std::unique_ptr<Values> values_;
    std::function<bool()> is_done_;  // empty once it is
  };

  Group() = default;
  // Throws when there are several ranks and no way to reach them.
  // No wait is longer than `job_timeout_s`, which is that of the job's own collectives.
  Group(std::uint32_t rank, std::uint32_t size, AllReduceMax all_reduce_max, std::function<void()> on_wait,
        std::optional<double> job_timeout_s = {});

  [[nodiscard]] std::uint32_t rank() const { return rank_; }
  [[nodiscard]] std::uint32_t size() const { return size_; }

  [[nodiscard]] Round start(Values values) const {
    return {size_ > 1 ? all_reduce_max_ : nullptr, std::move(values)};
  }
  // Every rank has as good as started it, so this waits only as long as for the daemon.
  Values finish(Round& round) const { return finish(round, timeout_s); }

  // Whether `finish` would return at once, after a moment's wait at most.
  static bool ends_soon(Round& round);

  // These wait far longer, since a rank may be reading its part, or be yet to start.
  Values max(Values values) const;
  bool any(bool value) const { return max({value ? 1 : 0})[0] != 0; }
  template <class T>
  T share(const T& value, std::uint32_t root = 0) const {
    return size_ == 1 ? value : decode<T>(broadcast(rank_ == root ? encode(value) : "", root));
  }
  // Runs `work` on each rank. If it throws on any, this throws on all.
  void together(const std::function<void()>& work) const;
  // For long work within `together` to call now and then. The ranks that wait for it then do not time out.
  static void keep_alive();
  // How long `max` waits.
  [[nodiscard]] double long_timeout_s() const;

  // The whole of which each rank gives its shard. All are in host memory.
  void gather(const Tensor& local, const Tensor& whole) const;

  double timeout_s = 120;
  std::function<std::uint64_t()> progress;  // while it changes, the time does not count
  std::function<std::string()> name_missing_rank;

 private:
  class Heartbeat;

  Values finish(Round& round, double limit_s) const;
  [[nodiscard]] std::string broadcast(const std::string& text, std::uint32_t root) const;

  std::uint32_t rank_ = 0;
  std::uint32_t size_ = 1;
  AllReduceMax all_reduce_max_;
  std::function<void()> on_wait_;
  std::optional<double> job_timeout_s_;
};

}  // namespace ckptd
