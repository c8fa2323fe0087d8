#pragma once

#include <filesystem>

#include "store/format/record.hpp"

namespace ckptd::cli {

// Copies and syncs the files of a framework's folder that refer to this checkpoint: a Trainer's checkpoint-N
// folder, or Lightning's .ckpt files. docs/format.md describes them. Returns their paths within the folder,
// which are none if the framework has removed them.
std::vector<std::string> copy_adapter_files(const std::filesystem::path& from, const Record& record,
                                            const std::filesystem::path& to);

// The config.json that the Trainer which made this checkpoint wrote beside the run. Empty if there is none.
std::string find_trainer_config(const std::filesystem::path& run, const Record& record);

}  // namespace ckptd::cli
