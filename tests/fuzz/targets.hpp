#pragma once

// Each parser, fed with arbitrary bytes. It may refuse them with an Error, and do nothing worse.

#include <map>
#include <string>
#include <vector>

namespace ckptd::fuzz {

struct Target {
  void (*parse)(std::string_view input);
  std::vector<std::string> seeds;  // all of them valid

  // Returns whether the input was accepted.
  [[nodiscard]] bool accepts(std::string_view input) const;
};

std::map<std::string, Target> targets();

}  // namespace ckptd::fuzz
