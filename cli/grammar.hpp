#pragma once

// The command line as the parser knows it, from which the manual page and the completions are written.

#include <string>
#include <vector>

namespace ckptd::cli {

struct Parameter {
  std::vector<std::string> flags;  // such as "-n" and "--dry-run"; none for a positional one
  std::string value;               // its value's name; empty for a switch
  std::string help;
  std::vector<std::string> choices;
  bool required = false;
  bool repeats = false;
};

struct Verb {
  std::string name;
  std::string help;
  std::vector<Parameter> parameters;
  std::vector<std::string> examples;
};

struct Grammar {
  std::string version;
  std::string summary;
  std::string notes;
  std::vector<Verb> verbs;
};

// `shell` is "bash", "zsh" or "fish".
std::string completion_script(const Grammar& grammar, const std::string& shell);
std::string manual_page(const Grammar& grammar);

}  // namespace ckptd::cli
