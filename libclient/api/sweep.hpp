#pragma once

// What the collections of C++ and Python share.

#include <filesystem>
#include <string>
#include <vector>

#include "ckptd/value.hpp"

namespace ckptd {

// Throws, naming the id, when one is empty, leaves the root directory, or comes twice.
void check_run_ids(const std::vector<std::string>& ids);

// Whether the run is finished, still has its last checkpoint, and recorded these settings. None matches any.
bool is_cached(const std::filesystem::path& directory, const Value& settings);

void free_ring(const std::filesystem::path& directory);

}  // namespace ckptd
