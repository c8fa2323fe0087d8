#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ckptd/error.hpp"
#include "ckptd/export.h"
#include "ckptd/info.hpp"
#include "ckptd/shards.hpp"
#include "ckptd/value.hpp"

namespace ckptd {

class Client;
class SlotLoan;
struct Ticket;

// Without one, a call waits for as long as the daemon makes progress.
using Timeout = std::optional<std::chrono::duration<double>>;

struct Options {
  std::filesystem::path config_file;  // TOML
  std::string config;                 // or TOML text
  std::string run_id;                 // by default the directory's name; a remote needs one
  Value settings;                     // JSON-like; a resume under different ones warns
  bool fresh = false;  // allows saving into a run that holds checkpoints without restoring first
  std::optional<std::uint32_t> rank;  // these two default to the launcher's
  std::optional<std::uint32_t> world_size;
  std::function<void(const std::string&)> on_warning;  // by default a line on standard error
  std::function<void()> on_wait;   // runs every 50 ms while a call waits, and may throw to interrupt it
  AllReduceMax all_reduce_max;     // needed when there are several ranks
  std::optional<DeviceMesh> mesh;  // recorded with each checkpoint
  Transport transport;             // needed to copy snapshots between nodes
};

struct SaveOptions {
  Metrics metrics;
  Value metadata;  // JSON-like
  bool persist = false;
  // With ring.capture = "overlap": tensors of the state that the caller neither changes nor frees until
  // `fence`. They are copied in the background.
  std::vector<Tensor> guarded;
};

enum class Pick : std::uint8_t { newest, best, healthy };

struct RestoreOptions {
  std::variant<Pick, std::int64_t, CheckpointInfo> step;
  std::vector<std::string> keys;  // path prefixes such as "model" or "model/lm_head"; empty means all
  bool strict = true;             // otherwise differences are reported, and the rest is loaded
  // Makes a tensor that has no place to go, given a node with its dtype, shape, strides and device.
  // By default it is in host memory.
  std::function<Tensor(const Value& like)> allocate;
  // Sees the tree before any tensor is read or anything is changed, and may throw to refuse it. To keep
  // to that when it falls back, a restore in place from disk that names no step then reads its chunks twice.
  std::function<void(const Value& tree)> check;
  // For `load`: whose per-rank values to take. Both default to the launcher's. A rank alone names one of the
  // job that saved.
  std::optional<std::uint32_t> rank;
  std::optional<std::uint32_t> world_size;
};

enum class Source : std::uint8_t { memory, disk, remote, peer };

struct Restored {
  Value state;
  std::int64_t step = 0;
  Source source = Source::disk;
  CheckpointInfo info;
  std::vector<std::string> differences;  // what a restore that is not strict left out
};

// Reads from disk alone: it needs no daemon, writes nothing, and is safe beside a live job.
// Throws when nothing is there.
CKPTD_API Restored load(const std::filesystem::path& directory, const RestoreOptions& options = {});
CKPTD_API Restored load(const std::filesystem::path& directory, Value& into,
                        const RestoreOptions& options = {});

// A handle on a run's checkpoints. It reads the directory at each call.
class CKPTD_API RunHistory {
 public:
  explicit RunHistory(const std::filesystem::path& directory);
  [[nodiscard]] const std::filesystem::path& directory() const { return directory_; }
  [[nodiscard]] std::vector<CheckpointInfo> history() const;  // oldest first
  [[nodiscard]] std::optional<CheckpointInfo> latest() const;

 private:
  std::filesystem::path directory_;
};

using TensorFunction = std::function<Tensor(const Tensor&)>;

struct RunOutput {
  Value state;
  std::optional<DeviceMesh> mesh;
  RunHistory history;
  // By each tensor's path: from this rank's part to the whole, which all ranks call together, and back. For a
  // tensor that is no shard they are the identity.
  std::map<std::string, TensorFunction> gather_fns;
  std::map<std::string, TensorFunction> shard_fns;
  std::string last_save_file_name;
  std::filesystem::path checkpoint_path;
};

// One captured snapshot, or one that was skipped.
class CKPTD_API Save {
 public:
  [[nodiscard]] bool skipped() const { return ticket_ == nullptr; }
  // The names of the alarms that this save raised, such as "loss_spike", gravest first. They are alike on all
  // ranks, and with several they come one save late.
  [[nodiscard]] const std::vector<std::string>& alarms() const { return alarms_; }
  // Makes the snapshot durable. Sure to work after `persist` or before the next save; throws when the
  // snapshot was skipped or has been replaced.
  CheckpointInfo wait(Timeout timeout = {}) const;  // NOLINT(modernize-use-nodiscard)

 private:
  friend class Client;
  Save(std::shared_ptr<Client> client, std::shared_ptr<Ticket> ticket, std::vector<std::string> alarms)
      : client_(std::move(client)), ticket_(std::move(ticket)), alarms_(std::move(alarms)) {}
  std::shared_ptr<Client> client_;
  std::shared_ptr<Ticket> ticket_;
  std::vector<std::string> alarms_;
};

// A slot of the ring, lent to be filled in place. Destroying it unpublished hands the slot back.
class CKPTD_API Loan {
 public:
  Loan(Loan&& other) noexcept;
  Loan& operator=(Loan&& other) noexcept;
  ~Loan();

  // Uninitialised memory in the slot. It must not be touched once the loan is published or destroyed.
  Tensor tensor(DType dtype, Shape shape);
  // The loan's own tensors are not copied; any others in `state` are, into the room that is left.
  Save publish(std::int64_t step, const Value& state, const SaveOptions& options = {}) &&;

 private:
  friend class Checkpointer;
  Loan(std::shared_ptr<Client> client, std::unique_ptr<SlotLoan> slot);
  std::shared_ptr<Client> client_;
  std::unique_ptr<SlotLoan> slot_;
};

// An open run. Threads may share it; a forked child may only destroy it, which releases nothing.
// All ranks open, save, restore, ask `should_checkpoint` and finish together, with the same steps.
class CKPTD_API Checkpointer {
 public:
  // Starts a daemon if none runs. Opening a run again in one process closes the older handle.
  explicit Checkpointer(const std::filesystem::path& directory, Options options = {});
  Checkpointer(Checkpointer&& other) noexcept = default;
  // Closes the run, but can only warn of an error: call `close` to get it.
  ~Checkpointer();

  // Captures the state, which may change as soon as this returns. An earlier write's failure is thrown from
  // here, after the capture.
  Save save(std::int64_t step, const Value& state, const SaveOptions& options = {});
  // Waits for a snapshot that is being copied in the background, and throws if it had to be dropped.
  void fence();
  // Has the ring made in the background, for a state that will be larger than this one by `growth_bytes`.
  // A restore in place does the same.
  void reserve(const Value& state, std::uint64_t growth_bytes = 0);
  // A slot with room for tensors of this size in all. Empty when none is free, unless `wait` is set.
  std::optional<Loan> loan(std::uint64_t size_bytes, bool wait = false);

  // The newest whole state, from its fastest source. Empty when the run holds nothing.
  std::optional<Restored> restore(const RestoreOptions& options = {});
  // The same, but it fills the tensors of `into` in place and replaces its other values.
  std::optional<Restored> restore(Value& into, const RestoreOptions& options = {});

  // Restores the newest state from before the last trouble with the loss, the gradients or replicas, and
  // arms the alarms again. If the same trouble comes back, it goes further. Throws when no such state is
  // left.
  Restored rollback(Value& into);

  // This rank's figures since it opened the run, by name, for a tracker. It waits for nothing.
  [[nodiscard]] std::map<std::string, double> stats() const;

  // Whether a snapshot is worth taking now. Cheap enough for every step.
  bool should_checkpoint(std::int64_t step, const Metrics& metrics = {});

  // Both count the checkpoints that only the remote has, whose paths exist once they are restored.
  [[nodiscard]] std::optional<CheckpointInfo> latest() const;
  [[nodiscard]] std::vector<CheckpointInfo> history() const;

  // Waits for every write that is under way or owed, and for the newest snapshot's copies on other nodes.
  void flush(Timeout timeout = {});
  // Makes the newest snapshot durable, waits for any upload, and throws any background error not thrown yet.
  void close();
  // Persists the final state, closes the run and marks it finished.
  RunOutput finish(std::int64_t step, const Value& state);
  // The same with the newest snapshot, which it loads. Throws if a later step was skipped.
  RunOutput finish();

 private:
  [[nodiscard]] Client& client() const;
  std::shared_ptr<Client> client_;
};

}  // namespace ckptd
