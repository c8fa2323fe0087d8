#include "python/native/ranks.hpp"

#include <nanobind/stl/vector.h>

#include <cstring>

#include "common/os/fail.hpp"

namespace ckptd::python {
namespace {

template <class Call>
auto calling_ranks(Call call) {
  const WithGil gil;
  try {
    return call();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    fail(ErrorCode::io, "cannot reach the other ranks: ", to_utf8(nb::str(error.value())));
  }
}

nb::object export_layout(const DistributedCheckpoint& checkpoint) {
  nb::object mesh = nb::none();
  if (checkpoint.mesh) {
    nb::list names;
    for (const std::string& name : checkpoint.mesh->axis_names) names.append(from_utf8(name));
    mesh = nb::make_tuple(names, checkpoint.mesh->axis_sizes);
  }
  nb::list tensors;
  for (const auto& [path, layout] : checkpoint.tensors) {
    nb::list boxes;
    for (const auto& [rank, offset, shape] : layout.boxes) boxes.append(nb::make_tuple(rank, offset, shape));
    tensors.append(
        nb::make_tuple(from_utf8(path), from_utf8(dtype_name(layout.dtype)), layout.full_shape, boxes));
  }
  return nb::make_tuple(nb::bytes(checkpoint.directory.c_str()), checkpoint.step, checkpoint.num_ranks, mesh,
                        tensors);
}

}  // namespace

AllReduceMax reducer_of(const nb::object& reduce) {
  if (reduce.is_none()) return nullptr;
  return [start = share(reduce)](std::span<std::int64_t> values) -> std::function<bool()> {
    const auto result =
        calling_ranks([&] { return share((*start)(nb::bytes(values.data(), values.size_bytes()))); });
    return [result, values] {
      return calling_ranks([&] {
        const nb::object answer = (*result)();
        if (answer.is_none()) return false;
        const auto bytes = nb::cast<nb::bytes>(answer);
        std::memcpy(values.data(), bytes.data(), std::min(bytes.size(), values.size_bytes()));
        return true;
      });
    };
  };
}

std::optional<DeviceMesh> mesh_of(const nb::object& mesh) {
  if (mesh.is_none()) return std::nullopt;
  DeviceMesh out{{}, nb::cast<std::vector<std::int64_t>>(mesh.attr("axis_sizes"))};
  for (const nb::handle name : mesh.attr("axis_names")) out.axis_names.push_back(to_utf8(name));
  return out;
}

void bind_layouts(nb::module_& module) {
  module.def(
      "open_layout",
      [](const nb::bytes& path) {
        const auto open = [text = std::string(path.c_str(), path.size())] {
          const WithoutGil released;
          return DistributedCheckpoint::open(text);
        };
        return export_layout(open());
      },
      Guarded());
  module.def(
      "even_split",
      [](std::int64_t total, std::int64_t parts, std::int64_t index) {
        const Range range = even_split(total, parts, index);
        return nb::make_tuple(range.offset, range.size);
      },
      Guarded());
}

}  // namespace ckptd::python
