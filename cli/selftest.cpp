// The test itself is in the Python package, since it trains with PyTorch where there is one.

#include <filesystem>

#include "cli/cli.hpp"
#include "common/os/child.hpp"
#include "common/os/fail.hpp"

namespace ckptd::cli {
namespace {

// That of the environment which holds this program. A self-contained wheel's launcher names its own.
std::string find_python() {
  const auto beside = std::filesystem::read_symlink("/proc/self/exe").replace_filename("python3");
  // The .deb's program lies beside the system's Python, where the user's packages are unlikely to be.
  if (beside != "/usr/bin/python3" && ::access(beside.c_str(), X_OK) == 0) return beside;
  return find_on_path("python3").value_or("python3");
}

}  // namespace

int selftest(const Arguments& arguments) {
  constexpr const char* kProgram =
      "import importlib.util, runpy, sys\n"
      "sys.path = list(filter(None, sys.path))\n"
      "if not importlib.util.find_spec('ckptd'):\n"
      "    sys.exit(f'ckpt: the self-test needs the package ckptd, which {sys.executable} lacks. '\n"
      "             'Install it, or name another Python with --python')\n"
      "runpy.run_module('ckptd._selftest', run_name='__main__')";
  const std::string python = arguments.file.empty() ? find_python() : arguments.file;
  const std::string directory = arguments.directory.empty() ? "." : arguments.directory;
  ::execlp(python.c_str(), python.c_str(), "-c", kProgram, directory.c_str(),
           arguments.json ? "json" : "text", nullptr);
  fail_errno("cannot start ", in_quotes(python));
}

}  // namespace ckptd::cli
