#include "cli/processes.hpp"

#include "common/os/system.hpp"
#include "common/os/text.hpp"

namespace ckptd::cli {

std::string process_status(std::int64_t pid, std::string_view field) {
  const std::string status = '\n' + read_system_file(cat("/proc/", pid, "/status"));
  const std::string label = cat('\n', field, ":\t");
  const std::size_t at = status.find(label);
  if (at == std::string::npos) return {};
  const std::size_t start = at + label.size();
  return status.substr(start, status.find('\n', start) - start);
}

std::optional<std::int64_t> parent_of_process(std::int64_t pid) {
  const std::string parent = process_status(pid, "PPid");
  return parent.empty() ? std::nullopt : std::optional<std::int64_t>(std::stoll(parent));
}

}  // namespace ckptd::cli
