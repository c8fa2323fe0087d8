#pragma once

// An optimizer numbers its parameters, and the numbers change with the layout. So where their names are
// known, several ranks save its state by name, and one rank saves the names beside it.

#include <string>
#include <unordered_set>
#include <vector>

#include "ckptd/value.hpp"

namespace ckptd {

inline constexpr std::string_view kParameterNames = "parameter_names";
// By key, as text. Only for optimizers whose state does not show them.
inline constexpr std::string_view kParameterShapes = "parameter_shapes";

// A dict of the target's `shapes` and `former_names`, both in the order of its parameters; `is_elementwise`,
// if its state has its parameters' shapes; and `has_parameter`, a callback that knows the names of all the
// state's parameters.
inline constexpr std::string_view kOptimizerHint = "optimizer";

// What the rest of the state has shown.
struct ModelFindings {
  bool fits = true;                         // so a name that it lacks is a parameter's old one
  std::unordered_set<std::string> resized;  // the parameters that their modules adapt as they load
};

struct Alignment {
  std::vector<std::string> left_over;    // the names that only the checkpoint has
  std::vector<std::string> differences;  // each goes on from the optimizer's path
};

// Gives a saved optimizer the parameter keys of `into`, matching by name, or else by position. A parameter
// that has no counterpart of its shape keeps the state that it has.
Alignment align_optimizer(Value& saved, const Value& into, const ModelFindings& model);

}  // namespace ckptd
