#pragma once

// What the binding adds for several ranks. All of it needs the GIL.

#include "ckptd/shards.hpp"
#include "python/native/convert.hpp"

namespace ckptd::python {

// `reduce` is a ckptd._core.group.Reduce, or None. The result takes the GIL by itself.
AllReduceMax reducer_of(const nb::object& reduce);

// `mesh` is a ckptd.DeviceMesh, or None.
std::optional<DeviceMesh> mesh_of(const nb::object& mesh);

void bind_layouts(nb::module_& module);

}  // namespace ckptd::python
