#pragma once

// Jobs on up to four nodes that copy their snapshots to each other, with one volume or with one on each node.
//
// It keeps the promises that the job has been given: a step that had its copies when `flush` returned
// survives the loss of that many nodes, and a durable one survives a power cut too. Each restore is held to
// them.

#include "tests/simulation/machines.hpp"
#include "tests/support/mail.hpp"

namespace ckptd::test {

class PeerCluster final : public Machines {
 public:
  static constexpr std::size_t kNodes = 4;

  struct Setup {
    bool shares_disk = false;
    std::uint32_t copies = 1;  // 0: the job is data-parallel
    std::uint32_t slots = 3;
  };
  enum class Fault : std::uint8_t {
    lost_node,  // with its disk
    power_cut,  // of all nodes
    power_cut_and_lost_disk,
    killed_daemon,
    killed_trainers,
    cut_link,
    failed_operation,  // a full disk, an I/O error, or a message that fails or is garbled
  };
  static constexpr std::size_t kFaultCount = 7;

  PeerCluster(std::uint64_t seed, Setup setup);
  ~PeerCluster() override;

  // Asked before each change to a volume and each message. It may name a fault that strikes there.
  std::function<std::optional<Fault>()> intercept;

  // Opens the run with a rank on each of these nodes, and restores it, with as many tries as that takes.
  void start_job(const std::vector<std::size_t>& nodes);
  void capture(Cause cause);
  void flush();
  void go_back() { step_ /= 2; }
  void close_job(Closing how);
  // Lets the copying go on for a while.
  void idle(std::uint64_t steps);
  void strike(Fault fault, std::size_t node);

  // False from a fault that ends the job until `recover`, which also brings the power back.
  [[nodiscard]] bool has_power() const override { return !is_struck_; }
  void recover();
  [[nodiscard]] std::uint64_t crashes() const { return crashes_; }
  [[nodiscard]] std::uint64_t restores_from_peers() const { return restores_from_peers_; }

  // These throw Violation. The first needs a job that has just been flushed, and the second none.
  void check_has_all_copies();
  void check_disks();

 private:
  // The oldest state that a restore may return, for as long as no more than `losses` nodes go.
  struct Promise {
    std::int64_t serial;
    std::uint32_t losses;
    bool is_durable;
  };

  [[nodiscard]] Volume& volume_of(std::size_t node) override {
    return *volumes_[setup_.shares_disk ? 0 : node];
  }
  [[nodiscard]] Config config_of(std::size_t node) const override;
  void on_step() override;

  void lose_nodes_ahead_of(const std::vector<std::size_t>& nodes);
  void add_volume(std::size_t node);
  Mail::Fate on_message(std::uint32_t from, std::uint32_t to);
  // A node whose memory is gone counts as lost to what is only in memory.
  void weaken_promises(bool loses_disk, bool loses_all_memory);
  void check_restore(const std::vector<std::optional<Restored>>& ranks);
  [[nodiscard]] std::uint32_t copies() const;

  Setup setup_;
  std::vector<std::shared_ptr<Volume>> volumes_;
  std::vector<std::shared_ptr<Volume>> lost_volumes_;
  std::set<std::size_t> blank_nodes_;  // whose disks are to be replaced
  std::unique_ptr<Mail> mail_;
  bool is_struck_ = false;
  bool has_failed_operation_ = false;  // in this job, which may then lack copies
  std::optional<std::size_t> cut_node_;
  double cut_at_s_ = 0;
  std::set<std::size_t> used_nodes_;
  std::int64_t step_ = 0;
  std::int64_t scheduled_ = 0;    // none comes twice, since a job does not persist the step that it resumed
  std::int64_t last_serial_ = 0;  // that this job has saved, if no rank skipped it
  bool last_is_owed_ = false;
  std::vector<Promise> promises_;
  std::uint64_t crashes_ = 0;
  std::uint64_t restores_from_peers_ = 0;
  Model model_;
};

}  // namespace ckptd::test
