#include "libclient/session/opening.hpp"

#include <array>
#include <charconv>

#include "common/os/limits.hpp"
#include "common/os/system.hpp"
#include "common/state/json.hpp"
#include "store/disk/disk.hpp"
#include "store/format/run_path.hpp"

namespace ckptd {
namespace {

// torchrun comes first, since it may itself run under Slurm. SLURM_NTASKS would not do: a batch script has it
// even when it starts one process.
constexpr std::array<std::pair<const char*, const char*>, 4> kLaunchers{
    {{"RANK", "WORLD_SIZE"},
     {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
     {"PMI_RANK", "PMI_SIZE"},
     {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}}};

std::uint32_t number_in(const char* variable) {
  const std::string text = environment(variable);
  std::uint32_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc{} || end != text.data() + text.size()) {
    fail(ErrorCode::invalid_argument, variable, " is ", in_quotes(text),
         ", not a number. Correct it, or pass rank and world_size");
  }
  return number;
}

std::pair<std::uint32_t, std::uint32_t> launcher_rank() {
  for (const auto& [rank, size] : kLaunchers) {
    if (!environment(rank).empty() && !environment(size).empty()) return {number_in(rank), number_in(size)};
  }
  return {0, 1};
}

// umask(2) can only be read by changing it, which would race with the host's threads.
std::uint32_t current_umask() {
  const std::string status = read_system_file("/proc/self/status");
  const std::size_t at = status.find("\nUmask:");
  return at == std::string::npos ? 022 : std::strtoul(status.c_str() + at + 7, nullptr, 8);
}

}  // namespace

std::pair<std::uint32_t, std::uint32_t> place_in_job(std::optional<std::uint32_t> rank,
                                                     std::optional<std::uint32_t> world_size) {
  const auto launched = world_size == 1U || (rank && world_size) ? std::pair(0U, 1U) : launcher_rank();
  return {rank.value_or(launched.first), world_size.value_or(launched.second)};
}

protocol::Open open_request(const std::string& path, const Options& options) {
  if (options.run_id.size() > limits::kKeyBytes)
    fail(ErrorCode::invalid_argument, "the run's id is longer than ", limits::kKeyBytes, " bytes");
  if (options.config.size() > limits::kJsonBytes)
    fail(ErrorCode::invalid_argument, "the config is larger than ", format_bytes(limits::kJsonBytes));
  if (!options.config.empty() && !options.config_file.empty())
    fail(ErrorCode::invalid_argument, "give a config or a config_file, not both");
  const auto [rank, world_size] = place_in_job(options.rank, options.world_size);
  return {.path = path,
          .run_id = options.run_id,
          .config_text = options.config_file.empty() ? options.config : read_config_file(options.config_file),
          .config_name = options.config_file,
          .settings = bounded_json(options.settings, "settings"),
          .rank = rank,
          .world_size = world_size,
          .umask = current_umask(),
          .process = ProcessId::self()};
}

std::string absolute_path(const std::filesystem::path& directory) {
  if (directory.empty() || directory.native().find('\0') != std::string::npos) {
    fail(ErrorCode::invalid_argument, in_quotes(directory.native()), " is not the name of a directory");
  }
  std::error_code error;
  const auto absolute = std::filesystem::absolute(directory, error);
  if (error) throw SystemError(error.value(), "cannot find the working directory");
  std::filesystem::path tidy;
  for (const auto& part : absolute) {
    if (!part.empty() && part != ".") tidy /= part;
  }
  return tidy;
}

Fd make_run_directory(const std::string& path) {
  check_run_path(path);
  std::vector<std::filesystem::path> missing;
  std::error_code error;
  for (std::filesystem::path at = path; at.has_relative_path() && !std::filesystem::exists(at, error);
       at = at.parent_path())
    missing.push_back(at);
  if (!missing.empty()) std::filesystem::create_directories(path, error);
  if (error) throw SystemError(error.value(), cat("cannot create the run's directory ", in_quotes(path)));
  // A checkpoint is only as durable as the path that leads to it.
  for (const auto& made : missing) open_disk(made)->sync_directory("..");
  return open_directory(path);
}

}  // namespace ckptd
