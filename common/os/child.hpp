#pragma once

// Starting other programs, never through a shell.

#include <sys/types.h>
#include <unistd.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace ckptd {

struct Launch {
  std::string program;  // an absolute path
  std::vector<std::string> words;
  std::vector<std::string> variables;
  int directory = -1;
  std::uint32_t umask = 0;
  int input = -1;  // -1: nothing
  int output = STDERR_FILENO;
  int errors = STDERR_FILENO;
  bool dies_with_thread = false;  // the calling one, however that ends
};

// The child leads a process group of its own.
pid_t start_child(Launch launch);
// Kills the child and its group, and reaps it.
void kill_child(pid_t child);

// An absolute path is returned as it is. Relative entries of the PATH are passed over.
std::optional<std::string> find_on_path(const std::string& name);
// This process's variables as NAME=VALUE, except systemd's socket and those that `leave_out` takes.
std::vector<std::string> inherited_variables(const std::function<bool(std::string_view)>& leave_out);

}  // namespace ckptd
