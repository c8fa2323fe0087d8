#include "ckptd/checkpointer.hpp"

#include "common/state/boxes.hpp"
#include "common/state/tree.hpp"
#include "libclient/api/open.hpp"
#include "libclient/restore/plan.hpp"
#include "libclient/restore/run_history.hpp"
#include "libclient/session/opening.hpp"
#include "store/format/run_path.hpp"

namespace ckptd {
namespace {

void adopt(Restored& restored, Value& into) {
  fill_skipped(restored.state, into);
  into = restored.state;
}

void check_operand(const std::string& path, const Tensor& tensor, DType dtype, const Shape& shape) {
  if (tensor.dtype == dtype && tensor.shape == shape) return;
  fail(ErrorCode::invalid_argument, path_label(path), " needs ", dtype_name(dtype), format_shape(shape),
       ", not ", value_text(tensor));
}

RunOutput output_of(Value state, const std::shared_ptr<Client>& client, const CheckpointInfo& last) {
  RunOutput output{std::move(state),     client->mesh(), RunHistory(client->disk().root()), {}, {},
                   last.path.filename(), last.path};
  walk_tree(output.state, [&](const std::string& path, const Value& node) {
    if (!node.is(Value::Kind::tensor)) return true;
    const Tensor& part = node.as_tensor();
    output.gather_fns[path] = output.shard_fns[path] = [](const Tensor& tensor) { return tensor; };
    if (part.full_shape.empty()) return true;
    output.gather_fns[path] = [client, path, dtype = part.dtype, full_shape = part.full_shape,
                               box = box_of(part)](const Tensor& local) {
      check_operand(path, local, dtype, box.shape);
      Tensor whole = Tensor::zeros(dtype, full_shape);
      client->group().gather(shard(local, full_shape, box.offset), whole);
      return whole;
    };
    output.shard_fns[path] = [path, dtype = part.dtype, full_shape = part.full_shape,
                              box = box_of(part)](const Tensor& whole) {
      check_operand(path, whole, dtype, full_shape);
      return view_of_box(whole, box);
    };
    return true;
  });
  return output;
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

RunHistory::RunHistory(const std::filesystem::path& directory) : directory_(absolute_path(directory)) {
  check_run_path(directory_);
}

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
    : client_(open_client(directory, std::move(options))) {}

Checkpointer::~Checkpointer() {
  if (client_) client_->close_quietly(std::uncaught_exceptions() > 0 ? Closing::abandon : Closing::together);
}

Client& Checkpointer::client() const {
  if (!client_) fail(ErrorCode::invalid_argument, "this Checkpointer has been moved");
  return *client_;
}

Save Checkpointer::save(std::int64_t step, const Value& state, const SaveOptions& options) {
  return client().save(step, state, options, {});
}

void Checkpointer::fence() { client().fence(); }

void Checkpointer::reserve(const Value& state, std::uint64_t growth_bytes) {
  client().reserve(state, growth_bytes);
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

Restored Checkpointer::rollback(Value& into) {
  Restored restored = client().rollback(&into, {});
  adopt(restored, into);
  return restored;
}

std::map<std::string, double> Checkpointer::stats() const { return client().stats(); }

bool Checkpointer::should_checkpoint(std::int64_t step, const Metrics& metrics) {
  return client().should_checkpoint(step, metrics);
}
std::optional<CheckpointInfo> Checkpointer::latest() const { return client().latest(); }
std::vector<CheckpointInfo> Checkpointer::history() const { return client().history(); }
void Checkpointer::flush(Timeout timeout) { client().flush(timeout); }
void Checkpointer::close() { client().close(); }

RunOutput Checkpointer::finish(std::int64_t step, const Value& state) {
  client().save(step, state, {}, {.is_final = true});
  return output_of(state, client_, client_->finish());
}

RunOutput Checkpointer::finish() {
  const CheckpointInfo last = client().finish();
  const Group& group = client_->group();
  const Group alone;
  const RestoreContext own_part{client_->disk(), alone, {group.rank(), group.size(), true}, warn_on_stderr};
  return output_of(load_tree(own_part, nullptr, {.step = last}).state, client_, last);
}

}  // namespace ckptd
