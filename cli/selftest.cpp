// The test itself is in the Python package, since it trains with PyTorch.

#include <filesystem>

#include "cli/cli.hpp"
#include "common/os/child.hpp"
#include "common/os/fail.hpp"

namespace ckptd::cli {
namespace {

// That of the environment which holds this program. A wheel keeps it in bin/, or else four levels below that.
std::string find_python() {
  const auto folder = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  for (const char* relative : {"python3", "../../../../bin/python3"}) {
    const auto path = (folder / relative).lexically_normal();
    // The .deb's program lies beside the system's Python, where the user's packages are unlikely to be.
    if (folder != "/usr/bin" && ::access(path.c_str(), X_OK) == 0) return path;
  }
  return find_on_path("python3").value_or("python3");
}

}  // namespace

int selftest(const Arguments& arguments) {
  constexpr const char* kProgram =
      "import importlib.util, runpy, sys\n"
      "sys.path = list(filter(None, sys.path))\n"
      "for name in ('ckptd', 'torch'):\n"
      "    if not importlib.util.find_spec(name):\n"
      "        sys.exit(f'ckpt: the self-test needs the package {name}, which {sys.executable} lacks. '\n"
      "                 'Install it, or name another Python with --python')\n"
      "runpy.run_module('ckptd._selftest', run_name='__main__')";
  const std::string python = arguments.file.empty() ? find_python() : arguments.file;
  const std::string directory = arguments.directory.empty() ? "." : arguments.directory;
  ::execlp(python.c_str(), python.c_str(), "-c", kProgram, directory.c_str(),
           arguments.json ? "json" : "text", nullptr);
  fail_errno("cannot start ", in_quotes(python));
}

}  // namespace ckptd::cli
