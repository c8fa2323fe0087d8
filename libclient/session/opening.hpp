#pragma once

#include <string>

#include "ckptd/checkpointer.hpp"
#include "common/ipc/protocol.hpp"

namespace ckptd {

// The rank and the world size; the launcher's where they are not given.
std::pair<std::uint32_t, std::uint32_t> place_in_job(std::optional<std::uint32_t> rank,
                                                     std::optional<std::uint32_t> world_size);

// Gathers what the daemon needs to know from the options, the launcher's variables and this process.
protocol::Open open_request(const std::string& path, const Options& options);

// Creates the run's directory and its parents, if need be, and opens it.
Fd make_run_directory(const std::string& path);

// Absolute, and without a slash at the end.
std::string absolute_path(const std::filesystem::path& directory);

}  // namespace ckptd
