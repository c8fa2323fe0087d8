#pragma once

// Tells a run's directory from what people mistake for one.

#include <filesystem>

namespace ckptd {

// The adapters keep their run under this name, within the framework's own folder.
inline constexpr const char* kAdapterRun = "_ckptd";
// In each of a Transformers Trainer's checkpoint-N folders.
inline constexpr const char* kTrainerMarker = "ckptd.json";

// Throws when `path` is a part of a run, or a copy of only a part, and says what to open instead. A run
// passes, and so does a place that has nothing of one. It writes nothing.
void check_run_path(const std::filesystem::path& path);

}  // namespace ckptd
