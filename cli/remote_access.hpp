#pragma once

// What `push` and `pull` share.

#include "cli/cli.hpp"
#include "cli/progress.hpp"
#include "daemon/core/base/config.hpp"
#include "remote/survey.hpp"

namespace ckptd::cli {

// The daemon's files and `--config`, with the remote that the arguments name, or else the directory
// remembers.
struct RemoteChoice {
  explicit RemoteChoice(const Arguments& arguments);
  Config config;
  std::string run_id;
};

// A run's directory, its remote, and a sign of life on the terminal.
class RemoteAccess {
 public:
  RemoteAccess(const std::string& directory, const RemoteChoice& choice, const char* doing);
  remote::Context& context() { return context_; }
  // Clears the progress line first.
  void say(const std::string& line);

 private:
  Fd directory_;
  const char* doing_;
  std::optional<Progress> progress_;
  remote::Monitor monitor_;
  remote::Context context_;
};

}  // namespace ckptd::cli
