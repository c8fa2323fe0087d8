#pragma once

// A module's own loader may take entries that differ from those that the module has: it resizes a buffer, or
// renames the keys of an earlier version. So before such differences count, the module is asked about them.

#include <string>
#include <vector>

#include "ckptd/value.hpp"

namespace ckptd {

inline constexpr std::string_view kModuleHint = "module";

struct Accepted {
  Dict entries;                   // those of the target, in which the accepted ones match anything
  std::vector<std::string> keys;  // of the accepted ones
};

// `into` has the hint: a callback that gets the saved tag and, by key, each saved tensor's dtype and shape.
// It returns the keys to rename, as a dict, and those that the loader accepts. The saved keys are renamed
// here.
Accepted ask_module(Value& saved, const Value& into);

}  // namespace ckptd
