#include <cstring>

#include "ckptd/checkpointer.hpp"
#include "ckptd/ckptd.h"
#include "common/os/fail.hpp"
#include "common/os/limits.hpp"
#include "common/state/dtype.hpp"
#include "common/state/json.hpp"
#include "common/state/tree.hpp"
#include "libclient/api/paths.hpp"

using namespace ckptd;

struct ckptd_run {
  Checkpointer checkpointer;
};
struct ckptd_state {
  Value root = Dict{};
};
struct ckptd_snapshot {
  Save save;
};

namespace {

thread_local std::string last_error;
thread_local std::string last_alarms;

ckptd_status failed(ckptd_status status, const char* message) noexcept {
  try {
    last_error = message;
  } catch (const std::bad_alloc&) {
    last_error.clear();
  }
  return status;
}

template <class Body>
ckptd_status guarded(Body body) noexcept {
  try {
    body();
    return CKPTD_OK;
  } catch (const Error& error) {
    return failed(static_cast<ckptd_status>(error.code()), error.what());
  } catch (const std::bad_alloc&) {
    return failed(CKPTD_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return failed(CKPTD_INVALID_ARGUMENT, error.what());
  } catch (...) {
    return failed(CKPTD_INVALID_ARGUMENT, "a callback threw an exception");
  }
}

template <class T>
T* given(T* pointer, const char* name) {
  if (pointer == nullptr) fail(ErrorCode::invalid_argument, "`", name, "` is null");
  return pointer;
}

// A caller built against another release may have a shorter or a longer struct.
template <class T>
std::size_t known_size(const T& theirs) {
  if (theirs.size < sizeof theirs.size)
    fail(ErrorCode::invalid_argument, "a struct's `size` is not set to its sizeof");
  return std::min(theirs.size, sizeof(T));
}

template <class T>
T read_struct(const T* theirs) {
  T ours{};
  if (theirs != nullptr) std::memcpy(&ours, theirs, known_size(*theirs));
  return ours;
}

template <class T>
void write_struct(T* theirs, T ours) {
  ours.size = theirs->size;
  std::memcpy(theirs, &ours, known_size(*theirs));
}

std::string text_of(const char* text) { return text != nullptr ? text : ""; }

Value json_of(const char* text, const char* name) {
  return text != nullptr ? from_user_json(text, name) : Value();
}

Metrics metrics_of(const char* text) {
  const Value parsed = json_of(text, "metrics");
  try {
    return text != nullptr ? metrics_from_value(parsed) : Metrics();
  } catch (const Error& error) {
    fail(ErrorCode::invalid_argument, "cannot read `metrics`: ", error.what());
  }
}

Timeout timeout_of(double seconds) { return seconds >= 0 ? Timeout(seconds) : std::nullopt; }

std::function<bool()> tester_of(const ckptd_options& in, void* request, const char* call) {
  return [is_done = in.is_done, context = in.context, request, call] {
    const int state = is_done(request, context);
    if (state < 0) fail(ErrorCode::io, "`", call, "` failed");
    return state > 0;
  };
}

AllReduceMax reducer_of(const ckptd_options& in) {
  given(in.is_done, "is_done");
  return [in](std::span<std::int64_t> values) {
    return tester_of(in, in.all_reduce_max(values.data(), values.size(), in.context), "all_reduce_max");
  };
}

Transport transport_of(const ckptd_options& in) {
  given(in.is_done, "is_done");
  given(in.send, "send");
  given(in.receive, "receive");
  return {[in](std::uint32_t rank, int tag, std::span<const std::byte> bytes) {
            return tester_of(in, in.send(rank, tag, bytes.data(), bytes.size(), in.context), "send");
          },
          [in](std::optional<std::uint32_t> rank, int tag, std::span<std::byte> bytes) {
            const std::int64_t from = rank ? std::int64_t{*rank} : -1;
            return tester_of(in, in.receive(from, tag, bytes.data(), bytes.size(), in.context), "receive");
          }};
}

RestoreOptions restore_options(const ckptd_restore_options* theirs) {
  const auto in = read_struct(theirs);
  if (in.pick > CKPTD_AT_STEP) fail(ErrorCode::invalid_argument, "`pick` is not a ckptd_pick");
  RestoreOptions options{.step = static_cast<Pick>(in.pick), .strict = in.lenient == 0};
  if (in.pick == CKPTD_AT_STEP) options.step = in.step;
  for (std::size_t i = 0; i < in.key_count; ++i)
    options.keys.emplace_back(given(given(in.keys, "keys")[i], "key"));
  return options;
}

// Checks `theirs` before the restore changes anything.
template <class Restore>
void report(ckptd_restored* theirs, Restore restore) {
  if (theirs != nullptr) known_size(*theirs);
  const std::optional<Restored> restored = restore();
  if (theirs == nullptr) return;
  write_struct(theirs, restored ? ckptd_restored{0, 1, restored->source == Source::memory ? 1 : 0,
                                                 restored->step, restored->differences.size(),
                                                 restored->source == Source::remote ? 1 : 0,
                                                 restored->source == Source::peer ? 1 : 0}
                                : ckptd_restored{});
}

template <class Make>
ckptd_status set(ckptd_state* state, const char* path, Make make) noexcept {
  return guarded([&] {
    Value value = make();
    Value& node = make_path(given(state, "state")->root, given(path, "path"));
    if (node.is_per_rank()) value.set_per_rank(true);  // a mark outlasts each step's new value
    if (node.is_replicated()) value.set_replicated(true);
    node = std::move(value);
  });
}

char* json_for_caller(const Value& value) {
  char* text = ::strdup(to_json(value).c_str());
  if (text == nullptr) throw std::bad_alloc();
  return text;
}

const Value& get(const ckptd_state* state, const char* path) {
  return value_at(given(state, "state")->root, given(path, "path"));
}

}  // namespace

const char* ckptd_last_error() { return last_error.c_str(); }

ckptd_status ckptd_state_new(ckptd_state** state) {
  return guarded([&] {
    ckptd_state*& out = *given(state, "state");
    out = new ckptd_state;
  });
}

void ckptd_state_free(ckptd_state* state) { delete state; }

ckptd_status ckptd_state_set_tensor(ckptd_state* state, const char* path, const ckptd_tensor* tensor) {
  return set(state, path, [&] {
    const auto in = read_struct(given(tensor, "tensor"));
    if (in.dimensions > limits::kDimensions)
      fail(ErrorCode::invalid_argument, "a tensor has at most ", limits::kDimensions, " dimensions");
    if (in.dimensions > 0) given(in.shape, "shape");
    Tensor out =
        Tensor::view(in.data, dtype_named(given(in.dtype, "dtype")), {in.shape, in.shape + in.dimensions});
    if (in.strides != nullptr) out.strides.assign(in.strides, in.strides + in.dimensions);
    if (in.on_cuda != 0) {
      out.memory = Memory::cuda;
      out.device = "cuda";
      out.stream = in.stream;
    }
    if (in.full_shape == nullptr) return out;
    given(in.offset, "offset");
    return shard(out, {in.full_shape, in.full_shape + in.dimensions}, {in.offset, in.offset + in.dimensions});
  });
}

ckptd_status ckptd_state_set_int(ckptd_state* state, const char* path, int64_t value) {
  return set(state, path, [&] { return value; });
}

ckptd_status ckptd_state_set_real(ckptd_state* state, const char* path, double value) {
  return set(state, path, [&] { return value; });
}

ckptd_status ckptd_state_set_string(ckptd_state* state, const char* path, const char* value) {
  return set(state, path, [&] { return given(value, "value"); });
}

ckptd_status ckptd_state_set_bytes(ckptd_state* state, const char* path, const void* data, size_t size) {
  return set(state, path, [&] {
    return size == 0 ? Bytes() : to_bytes({static_cast<const char*>(given(data, "data")), size});
  });
}

ckptd_status ckptd_state_mark_per_rank(ckptd_state* state, const char* path) {
  return set(state, path, [&] { return per_rank(get(state, path)); });
}

ckptd_status ckptd_state_mark_replicated(ckptd_state* state, const char* path) {
  return set(state, path, [&] { return replicated(get(state, path)); });
}

ckptd_status ckptd_state_get_tensor(const ckptd_state* state, const char* path, ckptd_tensor* tensor) {
  return guarded([&] {
    const Tensor& found = get(state, path).as_tensor();
    write_struct(
        given(tensor, "tensor"),
        {0, dtype_name(found.dtype).data(), found.shape.size(), found.shape.data(),
         found.strides.empty() ? nullptr : found.strides.data(), found.data,
         found.memory == Memory::cuda ? 1 : 0, found.full_shape.empty() ? nullptr : found.full_shape.data(),
         found.offset.empty() ? nullptr : found.offset.data()});
  });
}

ckptd_status ckptd_state_get_int(const ckptd_state* state, const char* path, int64_t* value) {
  return guarded([&] { *given(value, "value") = get(state, path).as_int(); });
}

ckptd_status ckptd_state_get_real(const ckptd_state* state, const char* path, double* value) {
  return guarded([&] { *given(value, "value") = get(state, path).as_real(); });
}

ckptd_status ckptd_state_get_string(const ckptd_state* state, const char* path, const char** value) {
  return guarded([&] { *given(value, "value") = get(state, path).as_string().c_str(); });
}

ckptd_status ckptd_state_get_bytes(const ckptd_state* state, const char* path, const void** data,
                                   size_t* size) {
  return guarded([&] {
    const Bytes& bytes = get(state, path).as_bytes();
    *given(data, "data") = bytes.data();
    *given(size, "size") = bytes.size();
  });
}

ckptd_status ckptd_state_each(const ckptd_state* state, void (*visit)(const char*, void*), void* context) {
  return guarded([&] {
    given(visit, "visit");
    walk_tree(given(state, "state")->root, [&](const std::string& path, const Value& node) {
      if (!is_container(node)) visit(path.c_str(), context);
      return true;
    });
  });
}

ckptd_status ckptd_open(const char* directory, const ckptd_options* options, ckptd_run** run) {
  return guarded([&] {
    *given(run, "run") = nullptr;
    const auto in = read_struct(options);
    Options ours{text_of(in.config_file), text_of(in.config), text_of(in.run_id),
                 json_of(in.settings, "settings"), in.fresh != 0};
    if (in.world_size > 0) {
      ours.rank = in.rank;
      ours.world_size = in.world_size;
    }
    if (in.on_warning != nullptr)
      ours.on_warning = [in](const std::string& message) { in.on_warning(message.c_str(), in.context); };
    if (in.all_reduce_max != nullptr) ours.all_reduce_max = reducer_of(in);
    if (in.send != nullptr || in.receive != nullptr) ours.transport = transport_of(in);
    *run = new ckptd_run{Checkpointer(given(directory, "directory"), std::move(ours))};
  });
}

ckptd_status ckptd_save(ckptd_run* run, int64_t step, const ckptd_state* state,
                        const ckptd_save_options* options, ckptd_snapshot** snapshot) {
  return guarded([&] {
    if (snapshot != nullptr) *snapshot = nullptr;
    last_alarms.clear();
    const auto in = read_struct(options);
    SaveOptions how{metrics_of(in.metrics), json_of(in.metadata, "metadata"), in.persist != 0};
    for (std::size_t i = 0; i < in.guarded_count; ++i)
      how.guarded.push_back(get(state, given(in.guarded, "guarded")[i]).as_tensor());
    Save save = given(run, "run")->checkpointer.save(step, given(state, "state")->root, how);
    last_alarms = join(save.alarms(), ",");
    if (snapshot != nullptr && !save.skipped()) *snapshot = new ckptd_snapshot{std::move(save)};
  });
}

ckptd_status ckptd_snapshot_wait(ckptd_snapshot* snapshot, double timeout_s) {
  return guarded([&] { given(snapshot, "snapshot")->save.wait(timeout_of(timeout_s)); });
}

void ckptd_snapshot_free(ckptd_snapshot* snapshot) { delete snapshot; }

ckptd_status ckptd_should_checkpoint(ckptd_run* run, int64_t step, const char* metrics, int* answer) {
  return guarded([&] {
    *given(answer, "answer") =
        given(run, "run")->checkpointer.should_checkpoint(step, metrics_of(metrics)) ? 1 : 0;
  });
}

ckptd_status ckptd_restore(ckptd_run* run, ckptd_state* state, const ckptd_restore_options* options,
                           ckptd_restored* restored) {
  return guarded([&] {
    report(restored, [&] {
      return given(run, "run")->checkpointer.restore(given(state, "state")->root, restore_options(options));
    });
  });
}

const char* ckptd_last_alarms() { return last_alarms.c_str(); }

ckptd_status ckptd_rollback(ckptd_run* run, ckptd_state* state, ckptd_restored* restored) {
  return guarded([&] {
    report(restored, [&] { return given(run, "run")->checkpointer.rollback(given(state, "state")->root); });
  });
}

ckptd_status ckptd_stats(const ckptd_run* run, char** json) {
  return guarded([&] {
    given(json, "json");
    Dict figures;
    for (const auto& [name, value] : given(run, "run")->checkpointer.stats())
      figures.emplace_back(name, value);
    *json = json_for_caller(std::move(figures));
  });
}

ckptd_status ckptd_load(const char* directory, ckptd_state* state, const ckptd_restore_options* options,
                        ckptd_restored* restored) {
  return guarded([&] {
    report(restored, [&] {
      return load(given(directory, "directory"), given(state, "state")->root, restore_options(options));
    });
  });
}

ckptd_status ckptd_history(const char* directory, char** json) {
  return guarded([&] {
    given(json, "json");
    List infos;
    for (const CheckpointInfo& info : RunHistory(given(directory, "directory")).history())
      infos.push_back(info_to_value(info));
    *json = json_for_caller(std::move(infos));
  });
}

ckptd_status ckptd_fence(ckptd_run* run) {
  return guarded([&] { given(run, "run")->checkpointer.fence(); });
}

ckptd_status ckptd_reserve(ckptd_run* run, const ckptd_state* state, uint64_t growth_bytes) {
  return guarded([&] { given(run, "run")->checkpointer.reserve(given(state, "state")->root, growth_bytes); });
}

ckptd_status ckptd_flush(ckptd_run* run, double timeout_s) {
  return guarded([&] { given(run, "run")->checkpointer.flush(timeout_of(timeout_s)); });
}

ckptd_status ckptd_finish(ckptd_run* run, int64_t step, const ckptd_state* state) {
  return guarded([&] { given(run, "run")->checkpointer.finish(step, given(state, "state")->root); });
}

ckptd_status ckptd_close(ckptd_run* run) {
  const std::unique_ptr<ckptd_run> owned(run);
  return guarded([&] {
    if (owned) owned->checkpointer.close();
  });
}
