#pragma once

// A model's config.json. It is edited as text, since it may hold what only Python reads, such as Infinity.

#include <string>
#include <string_view>

#include "ckptd/tensor.hpp"

namespace ckptd::exchange {

// A JSON object, without a byte-order mark, which Python's JSON reader refuses.
std::string read_config(const std::string& path);

// Sets the dtype of the model, and of each part that names one. `config` is a JSON object.
std::string with_dtype(std::string_view config, DType dtype);

}  // namespace ckptd::exchange
