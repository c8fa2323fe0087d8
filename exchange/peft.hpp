#pragma once

// The folder that PEFT's `save_pretrained` writes for an adapter.

#include <map>
#include <string>
#include <string_view>

#include "exchange/selection.hpp"

namespace ckptd::exchange {

inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
inline constexpr const char* kAdapterFile = "adapter_model.safetensors";
inline constexpr const char* kDefaultAdapter = "default";

// The text of each adapter's config, by its name, from the tag of a model's state dict.
// python/ckptd/_handlers/peft_configs.py puts it there.
std::map<std::string, std::string> recorded_adapters(std::string_view tag);

bool is_adapter_config(std::string_view config);

// Keeps those of a model's tensors that PEFT saves for this adapter, under the names that it gives them.
// Throws if there are none, or if PEFT computes what it saves.
void select_adapter(Selection& selection, const std::string& adapter, std::string_view config);

}  // namespace ckptd::exchange
