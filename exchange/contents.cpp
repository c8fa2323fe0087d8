#include "exchange/contents.hpp"

#include <algorithm>
#include <map>

#include "common/state/dtype.hpp"
#include "common/state/floats.hpp"
#include "common/state/tree.hpp"
#include "common/state/tree_codec.hpp"
#include "exchange/input.hpp"
#include "exchange/layouts.hpp"
#include "exchange/model_config.hpp"
#include "exchange/peft.hpp"

namespace ckptd::exchange {
namespace {

// Empty if there is no such file.
std::string text_if_there(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) ? InputFile(path).read_text() : "";
}

std::int64_t step_of(const Assembly& state) { return state.parts().front().manifest.header.id.step; }

std::string type_and_shape(const Tensor& tensor) {
  return cat(dtype_name(tensor.dtype), ' ', format_shape(tensor.shape));
}

class Chooser {
 public:
  Chooser(std::span<const Assembly> states, const ExportOptions& options, const std::string& format,
          const std::filesystem::path& folder)
      : states_(states), options_(options), folder_(folder), out_{format} {}

  Contents run() {
    out_.selection = select(states_.back());
    if (!options_.config_file.empty()) config_ = read_config(options_.config_file);
    const auto recorded = recorded_adapters(out_.selection.tag);
    const bool is_open = out_.format == kHuggingFace && options_.format.empty() && !options_.max_shard_bytes;
    if (is_open && (config_.empty() ? has_any(recorded) : is_adapter_config(config_))) out_.format = kPeft;
    if (out_.format == kPeft) {
      choose_adapter(recorded);
    } else {
      choose_model_config();
    }
    if (config_ != text_if_there(folder_ / (out_.format == kPeft ? kAdapterConfigFile : kConfigFile)))
      out_.config = config_;

    out_.conversions.resize(out_.selection.tensors.size());
    for (const Assembly& state : states_) add_versions(state);
    settle_conversions();
    return std::move(out_);
  }

 private:
  [[nodiscard]] Selection select(const Assembly& state) const {
    Selection selection =
        select_tensors(state.merged, options_.keys, out_.format == kHuggingFace || out_.format == kPeft);
    if (!adapter_.empty()) select_adapter(selection, adapter_, config_);
    return selection;
  }

  // A model may keep an adapter's config after the adapter was merged into it.
  [[nodiscard]] bool has_any(const std::map<std::string, std::string>& adapters) const {
    return std::ranges::any_of(adapters, [this](const auto& adapter) {
      return std::ranges::any_of(out_.selection.tensors, [&adapter](const Selected& tensor) {
        return cat(tensor.name, '.').find(cat('.', adapter.first, '.')) != std::string::npos;
      });
    });
  }

  void choose_adapter(const std::map<std::string, std::string>& recorded) {
    adapter_ = options_.adapter;
    if (adapter_.empty()) adapter_ = recorded.size() == 1 ? recorded.begin()->first : kDefaultAdapter;
    std::vector<std::string> others;
    for (const auto& [name, config] : recorded) {
      if (name != adapter_) others.push_back(name);
      if (name == adapter_ && config_.empty()) config_ = config;
    }
    if (!recorded.empty() && !recorded.contains(adapter_)) {
      fail(ErrorCode::not_found, "the model has no adapter ", in_quotes(adapter_),
           ". Choose one with --adapter: ", join(others, ", "));
    }
    if (config_.empty()) {
      fail(ErrorCode::invalid_argument,
           "the checkpoint does not hold the config of a PEFT adapter. Pass its ", kAdapterConfigFile,
           " with --config");
    }
    if (!others.empty() && options_.adapter.empty())
      out_.selection.notes.push_back("--adapter exports the model's other adapters: " + join(others, ", "));
    select_adapter(out_.selection, adapter_, config_);
  }

  void choose_model_config() {
    const std::filesystem::path beside = folder_ / kConfigFile;
    const bool keeps_own = config_.empty() && out_.format == kHuggingFace && !text_if_there(beside).empty();
    if (keeps_own && !options_.dtype.empty()) {
      config_ = read_config(beside);
    } else if (!keeps_own && config_.empty() && out_.format == kHuggingFace) {
      if (options_.found_config_file.empty()) return note_missing_config();
      config_ = read_config(options_.found_config_file);
    }
    if (config_.empty() || options_.dtype.empty()) return;
    const std::string before = std::exchange(config_, with_dtype(config_, dtype_named(options_.dtype)));
    if (!keeps_own || options_.overwrite) return;
    if (config_ != before) {
      out_.selection.notes.push_back(cat("the ", kConfigFile, " that was there does not say ", options_.dtype,
                                         ". --overwrite sets its dtype"));
    }
    config_.clear();
  }

  void note_missing_config() {
    const bool is_peft = std::ranges::any_of(out_.selection.tensors, [](const Selected& tensor) {
      return tensor.name.starts_with("base_model.model.");
    });
    out_.selection.notes.push_back(
        is_peft ? cat("for PEFT's folder, pass the adapter's ", kAdapterConfigFile, " with --config")
                : cat("from_pretrained also needs a ", kConfigFile, " there. Copy one in, or pass --config"));
  }

  template <class... Why>
  [[noreturn]] void refuse_mean(const Assembly& state, const Why&... why) const {
    fail(ErrorCode::mismatch, "cannot average steps ", step_of(state), " and ", step_of(states_.back()), ": ",
         why..., ". Lower --average, or choose the tensors with --keys");
  }

  [[nodiscard]] Selection select_earlier(const Assembly& state) const {
    try {
      return select(state);
    } catch (const Error& error) {
      refuse_mean(state, "in the former, ", error.what());
    }
  }

  void add_versions(const Assembly& state) {
    const Selection own = &state == &states_.back() ? out_.selection : select_earlier(state);
    std::map<std::string_view, const Tensor*> by_name;
    for (const Selected& selected : own.tensors) by_name[selected.name] = &selected.tensor;
    for (std::size_t index = 0; index < out_.conversions.size(); ++index) {
      const auto& [name, path, newest] = out_.selection.tensors[index];
      const auto found = by_name.extract(name);
      if (found.empty()) refuse_mean(state, "only the latter has ", path_label(path));
      const Tensor& tensor = *found.mapped();
      if (tensor.dtype != newest.dtype || tensor.shape != newest.shape)
        refuse_mean(state, path_label(path), " was ", type_and_shape(tensor), " and became ",
                    type_and_shape(newest));
      check_whole(state, tensor);
      out_.conversions[index].versions.push_back(tensor);
    }
    if (!by_name.empty())
      refuse_mean(state, "only the former has ", path_label(std::string(by_name.begin()->first)));
  }

  static void check_whole(const Assembly& state, const Tensor& tensor) {
    try {
      state.check(placeholder_of(tensor).array, box_of(tensor));
    } catch (const StateMismatch& mismatch) {
      fail(ErrorCode::mismatch, "cannot export a whole tensor: ", join(mismatch.differences(), "; "),
           ". Leave it out with --keys");
    }
  }

  [[nodiscard]] bool changes(const Conversion& conversion) const {
    const auto digest = [&](std::size_t state) {
      return states_[state].digest(placeholder_of(conversion.versions[state]).array);
    };
    for (std::size_t state = 1; state < states_.size(); ++state) {
      if (digest(state) != digest(0)) return true;
    }
    return false;
  }

  void settle_conversions() {
    std::vector<std::string> quantized;
    for (std::size_t index = 0; index < out_.conversions.size(); ++index) {
      Conversion& conversion = out_.conversions[index];
      const DType dtype = conversion.newest().dtype;
      const bool is_cast = !options_.dtype.empty() && is_wide_float(dtype);
      const bool has_changed = changes(conversion);
      conversion.dtype = is_cast ? dtype_named(options_.dtype) : dtype;
      // A frozen tensor is read once, and keeps its bits.
      if (!has_changed || !is_wide_float(real_dtype(dtype))) conversion.versions = {conversion.newest()};
      if (dtype >= DType::float8_e4m3fn && (has_changed || !options_.dtype.empty()))
        quantized.push_back(out_.selection.tensors[index].path);
    }
    if (quantized.empty()) return;
    out_.selection.notes.push_back(
        cat("floats of 8 bits or fewer are neither cast nor averaged: ", path_label(quantized[0]),
            quantized.size() > 1 ? cat(" and ", quantized.size() - 1, " more") : ""));
  }

  std::span<const Assembly> states_;
  const ExportOptions& options_;
  const std::filesystem::path& folder_;
  Contents out_;
  std::string config_;
  std::string adapter_;  // empty unless the format is PEFT's
};

}  // namespace

Contents choose_contents(std::span<const Assembly> states, const ExportOptions& options,
                         const std::string& format, const std::filesystem::path& folder) {
  return Chooser(states, options, format, folder).run();
}

}  // namespace ckptd::exchange
