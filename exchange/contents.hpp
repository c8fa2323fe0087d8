#pragma once

// What an export is to hold, before it is spread over files.

#include <filesystem>

#include "exchange/converter.hpp"
#include "exchange/options.hpp"
#include "exchange/selection.hpp"

namespace ckptd::exchange {

struct Contents {
  std::string format;
  Selection selection;                  // of the newest state
  std::vector<Conversion> conversions;  // one for each of its tensors
  std::string config;                   // empty if none is to be written
};

// `format` is what the options imply, which a PEFT model may change. Throws unless every tensor can be read
// whole, and is alike in all the states.
Contents choose_contents(std::span<const Assembly> states, const ExportOptions& options,
                         const std::string& format, const std::filesystem::path& folder);

}  // namespace ckptd::exchange
