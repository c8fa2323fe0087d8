// ckptd._native. Every call into the client releases the GIL first, since the client's hooks take it again
// while they hold the client's lock. Paths come as bytes, and small trees as JSON.

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <set>

#include "common/os/system.hpp"
#include "common/state/dtype.hpp"
#include "common/state/json.hpp"
#include "common/state/tree.hpp"
#include "libclient/api/open.hpp"
#include "libclient/api/sweep.hpp"
#include "libclient/follow/run_follower.hpp"
#include "libclient/session/opening.hpp"
#include "python/native/convert.hpp"
#include "python/native/ranks.hpp"
#include "python/native/small_objects.hpp"
#include "python/native/transport.hpp"
#include "store/format/attempt.hpp"
#include "store/format/run_path.hpp"

namespace ckptd::python {
namespace {

// Python issues them once the call is over, where a filter may turn one into an exception.
thread_local std::vector<std::string> pending_warnings;
void collect_warning(const std::string& message) { pending_warnings.push_back(message); }

void run_signal_handlers() {
  const WithGil gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

template <class Body>
auto without_gil(Body body) {
  const WithoutGil released;
  return body();
}

std::string text_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
Timeout timeout_of(std::optional<double> seconds) { return seconds ? Timeout(*seconds) : std::nullopt; }

Value parse_json(const std::string& text, const char* what) {
  return text == "null" ? Value() : from_user_json(text, what);
}

nb::object export_info(const CheckpointInfo& info) {
  return nb::make_tuple(to_json(info_to_value(info)), nb::bytes(info.path.c_str()));
}

constexpr std::array kSources{"memory", "disk", "remote", "peer"};

// One restore: what Python asked for, as the client takes it. `request` is a ckptd._restore.Request.
class Restore {
 public:
  explicit Restore(const nb::object& request) : request_(request), importer_(request.attr("translate")) {
    const nb::object step = request.attr("step");
    if (nb::isinstance<nb::int_>(step)) {
      options_.step = nb::cast<std::int64_t>(step);
    } else if (nb::isinstance<nb::tuple>(step)) {
      options_.step = CheckpointInfo{.step = nb::cast<std::int64_t>(step[0]),
                                     .attempt = nb::cast<std::uint32_t>(step[1]),
                                     .path = to_utf8(step[2])};
    } else if (!step.is_none()) {
      options_.step = to_utf8(step) == "best" ? Pick::best : Pick::healthy;
    }
    for (const nb::handle key : request.attr("keys")) options_.keys.push_back(to_utf8(key));
    options_.strict = nb::cast<bool>(request.attr("strict"));
    options_.rank = nb::cast<std::optional<std::uint32_t>>(request.attr("rank"));
    options_.world_size = nb::cast<std::optional<std::uint32_t>>(request.attr("world_size"));
    options_.allocate = [this](const Value& like) { return allocate(like); };
    options_.check = PureCheck{[this](const Value& tree) { check(tree); }};
    if (const nb::object into = request.attr("into"); !into.is_none()) into_ = importer_.tree(into);
  }

  template <class Call>
  nb::object run(Call call) {
    const SmallObjects side_by_side;
    return wait(call);
  }

  // For a call that may last long, and so must leave the room for small objects to other threads' saves.
  template <class Call>
  nb::object wait(Call call) {
    const std::optional<Restored> restored =
        without_gil([&] { return call(into_ ? &*into_ : nullptr, options_); });
    if (!restored) return nb::none();
    nb::list differences;
    for (const std::string& line : restored->differences) differences.append(from_utf8(line));
    return nb::make_tuple(export_tree(restored->state),
                          kSources.at(static_cast<std::size_t>(restored->source)),
                          export_info(restored->info), differences);
  }

 private:
  Tensor allocate(const Value& like) {
    const WithGil gil;
    const Tensor& wanted = like.as_tensor();
    Tensor made =
        importer_.tensor(request_.attr("allocate")(from_utf8(like.tag()), from_utf8(dtype_name(wanted.dtype)),
                                                   wanted.shape, wanted.strides, from_utf8(wanted.device)));
    made.device = wanted.device;
    return made;
  }

  void check(const Value& tree) {
    std::map<std::string, std::string> first_paths;
    const std::function<void(const Value&, const std::string*)> collect = [&](const Value& root,
                                                                              const std::string* key_path) {
      walk_tree(root, [&](const std::string& path, const Value& node) {
        const std::string& where = key_path != nullptr ? *key_path : path;
        if (node.tag().starts_with(tags::kOpaque)) first_paths.try_emplace(node.tag(), where);
        if (!node.is(Value::Kind::dict)) return true;
        for (const auto& [key, child] : node.as_dict()) {
          if (!key.tag().empty()) collect(key, &where);
        }
        return true;
      });
    };
    collect(tree, nullptr);
    const WithGil gil;
    for (const auto& [tag, path] : first_paths)
      request_.attr("check")(from_utf8(tag), from_utf8(path_label(path)));
  }

  nb::object request_;
  Importer importer_;
  std::optional<Value> into_;
  RestoreOptions options_;
};

// If one rank's request is refused, all ranks throw.
std::unique_ptr<Restore> restore_on_all_ranks(Client& client, const nb::object& request) {
  std::unique_ptr<Restore> restore;
  without_gil([&] {
    client.group().together([&] {
      const WithGil gil;
      restore = std::make_unique<Restore>(request);
    });
  });
  return restore;
}

std::shared_ptr<Client> open(const nb::bytes& directory, const nb::bytes& config_file,
                             const std::string& config, const nb::str& run_id, const std::string& settings,
                             bool fresh, std::optional<std::uint32_t> rank,
                             std::optional<std::uint32_t> world_size, const nb::object& reduce,
                             const nb::object& connect, std::optional<double> job_timeout_s,
                             const nb::bytes& program) {
  const Options options{text_of(config_file),
                        config,
                        to_utf8(run_id),
                        parse_json(settings, "settings"),
                        fresh,
                        rank,
                        world_size,
                        collect_warning,
                        run_signal_handlers,
                        reducer_of(reduce)};
  return without_gil([&, path = text_of(directory),
                      host = HostInfo{text_of(program), job_timeout_s, connector_of(connect)}] {
    return open_client(path, options, host);
  });
}

Save save(Client& client, std::int64_t step, nb::handle state, const nb::object& packer, Metrics metrics,
          const nb::object& late_metrics, const std::string& metadata, bool persist, bool is_final) {
  SaveExtras extras{.began_at_s = monotonic_seconds(), .is_final = is_final};
  if (!late_metrics.is_none()) {
    extras.late_metrics = [read = share(late_metrics)] {
      const WithGil gil;
      return nb::cast<Metrics>((*read)());
    };
  }
  SaveOptions options{std::move(metrics), parse_json(metadata, "metadata"), persist};
  const SmallObjects side_by_side;
  Importer importer(packer);
  const Value tree = importer.tree(state);
  extras.mesh = mesh_of(packer.attr("mesh"));
  if (const nb::object guard = packer.attr("guard"); !guard.is_none()) {
    using Ranges = std::vector<std::pair<std::uintptr_t, std::int64_t>>;
    for (const auto& [address, size] : nb::cast<Ranges>(guard.attr("ranges"))) {
      auto* data = reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
      options.guarded.push_back(Tensor::view(data, DType::uint8, {size}));
    }
    extras.find_change = [kept = share(guard)] {
      const WithGil gil;
      return to_utf8(kept->attr("find_change")());
    };
  }
  return without_gil([&] { return client.save(step, tree, options, std::move(extras)); });
}

void remove_named(Client& client, const std::vector<std::string>& names) {
  std::vector<CheckpointId> ids;
  for (const std::string& name : names) {
    const auto id = CheckpointId::parse(name);
    if (!id) fail(ErrorCode::invalid_argument, in_quotes(name), " is not the name of a checkpoint");
    ids.push_back(*id);
  }
  client.remove(ids);
}

// Whether a trainer or its daemon may still add to the run.
bool is_held(const nb::bytes& directory) {
  return without_gil([path = text_of(directory)] {
    return live_attempt(*open_disk(absolute_path(path)), wall_seconds()).has_value();
  });
}

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  const NativeCall call;
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    nb::list differences;
    if (const auto* mismatch = dynamic_cast<const StateMismatch*>(&error)) {
      for (const std::string& line : mismatch->differences()) differences.append(from_utf8(line));
    }
    const nb::object raised =
        nb::module_::import_("ckptd._core.errors")
            .attr("from_native")(static_cast<int>(error.code()), from_utf8(error.what()), differences);
    PyErr_SetObject(raised.type().ptr(), raised.ptr());
  }
}

nb::list export_infos(const std::vector<CheckpointInfo>& infos) {
  nb::list exported;
  for (const CheckpointInfo& info : infos) exported.append(export_info(info));
  return exported;
}

void bind_client(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Save>(module, "Save")
      .def_prop_ro("skipped", &Save::skipped)
      .def_prop_ro("alarms", &Save::alarms)
      .def(
          "wait",
          [](const Save& self, std::optional<double> timeout) {
            return export_info(without_gil([&] { return self.wait(timeout_of(timeout)); }));
          },
          "timeout"_a.none(), Guarded());
  nb::class_<Client>(module, "Client")
      .def("save", save, "step"_a, "state"_a.none(), "packer"_a, "metrics"_a, "late_metrics"_a.none(),
           "metadata"_a, "persist"_a, "is_final"_a, Guarded())
      .def(
          "restore",
          [](Client& self, const nb::object& request) {
            const auto restore = restore_on_all_ranks(self, request);
            const auto growth_bytes = nb::cast<std::uint64_t>(request.attr("translate").attr("growth_bytes"));
            return restore->run([&](const Value* into, const RestoreOptions& options) {
              return self.restore(into, options, growth_bytes);
            });
          },
          Guarded())
      .def(
          "rollback",
          [](Client& self, const nb::object& request) {
            return restore_on_all_ranks(self, request)
                ->run([&](const Value* into, const RestoreOptions& options) {
                  return self.rollback(into, options);
                });
          },
          Guarded())
      .def("stats", &Client::stats, Released())
      .def_prop_ro("overlaps", &Client::overlaps)
      .def_prop_ro("has_own_disks", &Client::has_own_disks)
      .def_prop_ro("directory",
                   [](Client& self) {
                     const std::string root = without_gil([&] { return std::string(self.disk().root()); });
                     return nb::bytes(root.data(), root.size());
                   })
      .def(
          "captured", [](Client& self) { return export_infos(without_gil([&] { return self.captured(); })); },
          Guarded())
      .def(
          "share", [](Client& self, const std::string& text) { return self.group().share(text); }, Released())
      .def("fence", &Client::fence, Released())
      .def(
          "reserve",
          [](Client& self, nb::handle state, const nb::object& packer) {
            Importer importer(packer);
            const Value tree = importer.tree(state);
            const auto growth_bytes = nb::cast<std::uint64_t>(packer.attr("growth_bytes"));
            without_gil([&] { self.reserve(tree, growth_bytes); });
          },
          "state"_a.none(), "packer"_a, Guarded())
      .def(
          "history", [](Client& self) { return export_infos(without_gil([&] { return self.history(); })); },
          Guarded())
      .def(
          "latest",
          [](Client& self) {
            const auto info = without_gil([&] { return self.latest(); });
            return info ? export_info(*info) : nb::none();
          },
          Guarded())
      .def("observe", &Client::observe, Released())
      .def("should_checkpoint", &Client::should_checkpoint, Released())
      .def(
          "flush", [](Client& self, std::optional<double> timeout) { self.flush(timeout_of(timeout)); },
          "timeout"_a.none(), Released())
      .def("remove", remove_named, Released())
      .def(
          "close",
          [](Client& self, bool abandon, bool alone) {
            self.close(abandon ? Closing::abandon : alone ? Closing::alone : Closing::together);
          },
          "abandon"_a, "alone"_a = false, Released())
      .def(
          "gather",
          [](Client& self, nb::handle shard_and_whole, const nb::object& packer) {
            Importer importer(packer);
            const List tensors = importer.tree(shard_and_whole).as_list();
            without_gil([&] { self.group().gather(tensors.at(0).as_tensor(), tensors.at(1).as_tensor()); });
          },
          Guarded())
      .def(
          "finish", [](Client& self) { return export_info(without_gil([&] { return self.finish(); })); },
          Guarded());
  module.def("open", open, "directory"_a, "config_file"_a, "config"_a, "run_id"_a, "settings"_a, "fresh"_a,
             "rank"_a.none(), "world_size"_a.none(), "reduce"_a.none(), "connect"_a.none(),
             "job_timeout_s"_a.none(), "program"_a, Guarded());
}

void bind_follower(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<RunFollower>(module, "Follower")
      .def(
          "__init__",
          [](RunFollower* self, const nb::bytes& directory, std::optional<double> timeout) {
            without_gil([&, path = text_of(directory)] {
              new (self) RunFollower(path, timeout_of(timeout), collect_warning, run_signal_handlers);
            });
          },
          "directory"_a, "timeout"_a.none(), Guarded())
      .def_prop_ro("is_over", &RunFollower::is_over)
      .def(
          "try_next",
          [](RunFollower& self, const nb::object& request) {
            return Restore(request).wait(std::bind_front(&RunFollower::try_next, &self));
          },
          Guarded());
}

void bind_runs(nb::module_& module) {
  module.def(
      "load",
      [](const nb::bytes& directory, const nb::object& request) {
        return Restore(request).run(
            [path = text_of(directory)](const Value* into, const RestoreOptions& options) {
              return load_tree(path, into, options, collect_warning, run_signal_handlers);
            });
      },
      Guarded());
  module.def(
      "history",
      [](const nb::bytes& directory) {
        return export_infos(without_gil([path = text_of(directory)] { return RunHistory(path).history(); }));
      },
      Guarded());
  module.def(
      "latest",
      [](const nb::bytes& directory) {
        const auto info = without_gil([path = text_of(directory)] { return RunHistory(path).latest(); });
        return info ? export_info(*info) : nb::none();
      },
      Guarded());
  module.def("is_held", is_held, Guarded());
  module.def(
      "check_run_path",
      [](const nb::bytes& directory) {
        without_gil([path = text_of(directory)] { check_run_path(absolute_path(path)); });
      },
      Guarded());
  module.def("check_run_ids", check_run_ids, Guarded());
  module.def(
      "is_cached",
      [](const nb::bytes& directory, const std::string& settings) {
        return without_gil(
            [&, path = text_of(directory)] { return is_cached(path, parse_json(settings, "settings")); });
      },
      Guarded());
  module.def(
      "free_ring",
      [](const nb::bytes& directory) { without_gil([path = text_of(directory)] { free_ring(path); }); },
      Guarded());
}

}  // namespace
}  // namespace ckptd::python

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace ckptd;
  using namespace ckptd::python;
  nb::set_leak_warnings(false);  // a forked child rightly frees nothing
  nb::register_exception_translator(translate_error);
  bind_client(module);
  bind_follower(module);
  bind_runs(module);
  bind_layouts(module);
  module.def(
      "take_warnings",
      [] {
        nb::list messages;
        for (const std::string& message : std::exchange(pending_warnings, {}))
          messages.append(from_utf8(message));
        return messages;
      },
      Guarded());
  nb::list dtypes;
  for (std::size_t i = 0; i < kDTypeCount; ++i) dtypes.append(from_utf8(dtype_name(static_cast<DType>(i))));
  module.attr("DTYPES") = dtypes;
  module.attr("MAX_JSON_BYTES") = limits::kJsonBytes;
  module.attr("MAX_METRIC_VALUES") = limits::kMetricValues;
  module.attr("MAX_METRIC_NAME_BYTES") = kMetricNameBytes;
  module.attr("VERSION") = CKPTD_VERSION;
}
