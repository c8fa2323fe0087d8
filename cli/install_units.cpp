// Gives a user without the .deb its systemd user units, pointed at this installation's programs.

#include <sys/wait.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "cli/cli.hpp"
#include "common/os/child.hpp"
#include "common/os/fail.hpp"
#include "common/os/system.hpp"
#include "user_units.hpp"

namespace ckptd::cli {
namespace {

constexpr std::string_view kUnitMark = "# Written by `ckpt install-units`.";

std::filesystem::path user_unit_directory() {
  const std::string xdg = environment("XDG_CONFIG_HOME"), home = environment("HOME");
  if (xdg.starts_with('/')) return xdg + "/systemd/user";
  if (home.starts_with('/')) return home + "/.config/systemd/user";
  fail(ErrorCode::invalid_argument, "HOME is not set. Name the directory for the units");
}

// The program of that name beside this one, as the first word of a unit's command.
std::string program_in_unit(const char* name) {
  const std::string path = std::filesystem::read_symlink("/proc/self/exe").replace_filename(name);
  if (::access(path.c_str(), X_OK) != 0) fail_errno("cannot use ", in_quotes(path));
  if (path.find_first_of("\"'\\") != std::string::npos || printable(path) != path) {
    fail(ErrorCode::invalid_argument, "systemd cannot start ", in_quotes(path),
         ", whose path has a quote, a backslash or an unprintable character. Install ckptd elsewhere");
  }
  std::string word = "\"";
  for (const char letter : path) word.append(letter == '%' ? 2 : 1, letter);
  return word + '"';
}

std::string unit_for_this_installation(const char* packaged) {
  std::string unit = cat(kUnitMark, " Make changes with `systemctl --user edit`, which keeps them.\n");
  std::istringstream lines(packaged);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("Documentation=")) continue;  // a wheel has no manual pages
    for (const char* name : {"ckptd", "ckpt"}) {
      const std::size_t start = line.find('=') + 1;
      if (line.starts_with("Exec") && line.substr(start, line.find(' ') - start) == name)
        line.replace(start, std::string_view(name).size(), program_in_unit(name));
    }
    unit += line + '\n';
  }
  return unit;
}

void write_unit(const std::filesystem::path& path, const std::string& text) {
  const std::string draft = path.string() + ".new";
  std::ofstream file(draft);
  file << text;
  file.close();
  if (!file || ::rename(draft.c_str(), path.c_str()) != 0)
    fail_errno("cannot write ", in_quotes(path.string()));
}

void run_user_systemctl(std::vector<std::string> words) {
  words.insert(words.begin(), {"systemctl", "--user"});
  int status = -1;
  if (const auto program = find_on_path("systemctl")) {
    const auto variables = inherited_variables([](std::string_view) { return false; });
    const Fd root = open_directory("/");
    const pid_t child = start_child(
        {.program = *program, .words = words, .variables = variables, .directory = root.get(), .umask = 022});
    ::waitpid(child, &status, 0);
  }
  if (status != 0) {
    fail(ErrorCode::daemon, "the units are written, but `", join(words, " "),
         "` failed. It needs a login session under systemd, which containers and batch jobs lack. ",
         "ckptd also works without the units");
  }
}

}  // namespace

int install_units(const Arguments& arguments) {
  const bool starts = arguments.directory.empty();
  const auto directory = starts ? user_unit_directory() : std::filesystem::path(arguments.directory);
  const std::pair<std::filesystem::path, std::string> units[] = {
      {directory / "ckptd.service", unit_for_this_installation(kUserServiceUnit)},
      {directory / "ckptd.socket", unit_for_this_installation(kUserSocketUnit)}};
  for (const auto& [path, text] : units) {
    if (::access(path.c_str(), F_OK) == 0 && !read_config_file(path).starts_with(kUnitMark)) {
      fail(ErrorCode::invalid_argument, in_quotes(path.string()),
           " was not written by this command. Move it away first");
    }
  }
  if (std::error_code error; !std::filesystem::create_directories(directory, error) && error)
    throw SystemError(error.value(), cat("cannot create ", in_quotes(directory.string())));
  for (const auto& [path, text] : units) {
    write_unit(path, text);
    print_line("wrote " + path.string());
  }
  if (!starts) return 0;

  run_user_systemctl({"daemon-reload"});
  run_user_systemctl({"enable", "--now", "ckptd.socket"});
  run_user_systemctl({"try-restart", "ckptd.service"});  // after an upgrade. The rings outlive a restart.
  print_line(
      "New jobs now use systemd's daemon. To keep it after you log out, run `loginctl enable-linger`.");
  return 0;
}

}  // namespace ckptd::cli
