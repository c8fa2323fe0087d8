#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "exchange/options.hpp"
#include "exchange/selection.hpp"
#include "libclient/restore/assembly.hpp"
#include "store/format/history.hpp"

namespace ckptd::exchange {

struct Exported {
  std::string format;
  std::filesystem::path folder;
  std::vector<std::string> files;
  std::size_t tensors = 0;
  std::uint64_t size_bytes = 0;             // of the tensors
  std::map<std::string, std::string> tied;  // each name that was not written, with the one that was
  std::vector<LeftOut> left_out;
  std::vector<std::string> notes;  // for the user
};

// The format that the options name or imply. Throws when they contradict each other.
std::string format_of(const ExportOptions& options);

// Writes all of the output, or nothing. Of several states, oldest first, it writes the mean.
Exported export_states(std::span<const Assembly> states, const ExportOptions& options,
                       const OnProgress& on_progress);
Exported export_checkpoints(Disk& disk, std::span<const Record> records, const ExportOptions& options,
                            const OnProgress& on_progress);

}  // namespace ckptd::exchange
