#pragma once

#include "ckptd/shards.hpp"
#include "python/native/convert.hpp"

namespace ckptd::python {

// `connect` is None, or returns a ckptd._core.gloo.GlooLink. This needs the GIL, and its result takes it by
// itself. The transport's own functions never wait for it.
std::function<Transport()> connector_of(const nb::object& connect);

}  // namespace ckptd::python
