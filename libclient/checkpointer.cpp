#include "ckptd/checkpointer.hpp"

#include "common/tree.hpp"
#include "libclient/client.hpp"
#include "libclient/plan.hpp"

namespace ckptd {
namespace {

void adopt(Restored& restored, Value& into) {
  fill_skipped(restored.state, into);
  into = restored.state;
}

RunOutput output_of(Value state, const std::filesystem::path& directory, const CheckpointInfo& last) {
  std::map<std::string, TensorFunction> identities;
  walk_tree(state, [&identities](const std::string& path, const Value& node) {
    if (node.is(Value::Kind::tensor)) identities[path] = [](const Tensor& tensor) { return tensor; };
    return true;
  });
  return {std::move(state),     std::nullopt, RunHistory(directory), identities, identities,
          last.path.filename(), last.path};
}

}  // namespace

Restored load(const std::filesystem::path& directory, const RestoreOptions& options) {
  return load_tree(directory, nullptr, options, warn_on_stderr, {});
}

Restored load(const std::filesystem::path& directory, Value& into, const RestoreOptions& options) {
  Restored restored = load_tree(directory, &into, options, warn_on_stderr, {});
  adopt(restored, into);
  return restored;
}

RunHistory::RunHistory(const std::filesystem::path& directory) : directory_(absolute_path(directory)) {}
std::vector<CheckpointInfo> RunHistory::history() const { return read_history(*open_disk(directory_)); }
std::optional<CheckpointInfo> RunHistory::latest() const { return read_latest(*open_disk(directory_)); }

CheckpointInfo Save::wait(Timeout timeout) const { return client_->wait(ticket_.get(), timeout); }

Loan::Loan(std::shared_ptr<Client> client, std::unique_ptr<SlotLoan> slot)
    : client_(std::move(client)), slot_(std::move(slot)) {}
Loan::Loan(Loan&& other) noexcept = default;
Loan& Loan::operator=(Loan&& other) noexcept = default;
Loan::~Loan() = default;

Tensor Loan::tensor(DType dtype, Shape shape) {
  if (!slot_) fail(ErrorCode::invalid_argument, "this loan has been published or moved");
  return slot_->lend(dtype, std::move(shape));
}

Save Loan::publish(std::int64_t step, const Value& state, const SaveOptions& options) && {
  if (!slot_) fail(ErrorCode::invalid_argument, "this loan has been published or moved");
  return client_->publish(std::move(slot_), step, state, options);
}

Checkpointer::Checkpointer(const std::filesystem::path& directory, Options options)
    : client_(Client::open(directory, std::move(options))) {}

Checkpointer::~Checkpointer() {
  if (client_) client_->close_quietly();
}

Client& Checkpointer::client() const {
  if (!client_) fail(ErrorCode::invalid_argument, "this Checkpointer has been moved");
  return *client_;
}

Save Checkpointer::save(std::int64_t step, const Value& state, const SaveOptions& options) {
  return client().save(step, state, options, {});
}

std::optional<Loan> Checkpointer::loan(std::uint64_t size_bytes, bool wait) {
  auto slot = client().borrow(size_bytes, wait);
  return slot ? std::optional(Loan(client_, std::move(slot))) : std::nullopt;
}

std::optional<Restored> Checkpointer::restore(const RestoreOptions& options) {
  return client().restore(nullptr, options);
}

std::optional<Restored> Checkpointer::restore(Value& into, const RestoreOptions& options) {
  auto restored = client().restore(&into, options);
  if (restored) adopt(*restored, into);
  return restored;
}

bool Checkpointer::should_checkpoint(std::int64_t step, const Metrics& metrics) {
  return client().should_checkpoint(step, metrics);
}
std::optional<CheckpointInfo> Checkpointer::latest() const { return read_latest(client().disk()); }
std::vector<CheckpointInfo> Checkpointer::history() const { return read_history(client().disk()); }
void Checkpointer::flush(Timeout timeout) { client().flush(timeout); }
void Checkpointer::close() { client().close(); }

RunOutput Checkpointer::finish(std::int64_t step, const Value& state) {
  client().save(step, state, {}, {.is_final = true});
  return output_of(state, client_->disk().root(), client_->finish());
}

RunOutput Checkpointer::finish() {
  const CheckpointInfo last = client().finish();
  return output_of(load(client_->disk().root(), {.step = last}).state, client_->disk().root(), last);
}

}  // namespace ckptd
