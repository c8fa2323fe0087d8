#pragma once

// Addresses a tree by paths such as "model/fc.weight" or "layers/0".

#include <string_view>

#include "ckptd/value.hpp"

namespace ckptd {

void check_path_depth(std::string_view path);
// Throws when nothing is there.
const Value& value_at(const Value& root, std::string_view path);

// Makes the dicts on the way. Throws when a value that is not a container is in the way.
Value& make_path(Value& root, std::string_view path);

}  // namespace ckptd
