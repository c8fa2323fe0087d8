#pragma once

// An optimizer numbers its parameters, and the numbers change with the layout. So where their names are
// known, several ranks save its state by name, and one rank saves the names beside it.

#include <string>
#include <vector>

#include "ckptd/value.hpp"

namespace ckptd {

inline constexpr std::string_view kParameterNames = "parameter_names";

// Gives a saved optimizer the parameter keys of `into`, matching by name, or else by position. Returns the
// names that only the checkpoint has, and adds those that it lacks to `missing`.
std::vector<std::string> align_optimizer(Value& saved, const Value& into, std::vector<std::string>& missing);

}  // namespace ckptd
