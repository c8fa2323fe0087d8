#include "exchange/peft.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <set>

#include "common/os/fail.hpp"
#include "common/state/json.hpp"
#include "common/state/tree_codec.hpp"
#include "exchange/json_text.hpp"

namespace ckptd::exchange {
namespace {

// A method whose file holds the model's tensors as they are. It keeps them in dicts of adapters, whose names
// start with `prefix`, as in "q_proj.lora_A.default.weight".
struct PeftMethod {
  std::string_view type;
  std::string_view prefix;
};

constexpr std::string_view kPromptEncoder = "prompt_encoder";
constexpr std::array<PeftMethod, 12> kPeftMethods{{{"LORA", "lora_"},
                                                   {"IA3", "ia3_"},
                                                   {"LOHA", "hada_"},
                                                   {"LOKR", "lokr_"},
                                                   {"OFT", "oft_"},
                                                   {"BOFT", "boft_"},
                                                   {"HRA", "hra_"},
                                                   {"FOURIERFT", "fourierft_"},
                                                   {"LN_TUNING", "ln_tuning_"},
                                                   {"TRAINABLE_TOKENS", "trainable_tokens_"},
                                                   {"PROMPT_TUNING", kPromptEncoder},
                                                   {"PREFIX_TUNING", kPromptEncoder}}};

constexpr std::string_view kModulesToSave = "modules_to_save";
constexpr std::string_view kTokensDelta = "trainable_tokens_delta";
constexpr std::string_view kPeftRoot = "base_model.";

std::string setting_of(const Value& config, std::string_view name) {
  const Value* found = config.find(name);
  return found != nullptr && found->is(Value::Kind::string) ? found->as_string() : "";
}

const PeftMethod& method_of(const Value& config) {
  const std::string type = setting_of(config, "peft_type");
  if (type.empty())
    fail(ErrorCode::invalid_argument, "the config has no \"peft_type\", so it is not an adapter's");
  const Value* projection = config.find("prefix_projection");
  const bool is_projected =
      projection != nullptr && projection->is(Value::Kind::boolean) && projection->as_bool();
  const auto* const method = std::ranges::find(kPeftMethods, type, &PeftMethod::type);
  if (method != kPeftMethods.end() && !is_projected) return *method;
  fail(ErrorCode::invalid_argument, "ckpt cannot write PEFT's folder for ", in_quotes(type),
       is_projected ? " with a prefix_projection" : "",
       ". Fill the model with `ckptd.load`, and call its `save_pretrained`");
}

// A name within a dict of adapters: LAYER DICT "." ADAPTER REST.
struct AdapterKey {
  std::string_view layer;  // empty, or it ends with a dot
  std::string_view dict;
  std::string_view adapter;
  std::string_view rest;  // empty, or it starts with a dot
};

std::optional<AdapterKey> adapter_key(std::string_view name, const PeftMethod& method) {
  std::optional<AdapterKey> found;
  for (std::size_t at = 0, dot = 0; (dot = name.find('.', at)) != std::string_view::npos; at = dot + 1) {
    const std::string_view word = name.substr(at, dot - at);
    if (!word.starts_with(method.prefix) && word != kModulesToSave && word != kTokensDelta) continue;
    const std::size_t end = std::min(name.find('.', dot + 1), name.size());
    found = {name.substr(0, at), word, name.substr(dot + 1, end - dot - 1), name.substr(end)};
    if (word == kModulesToSave) break;
    dot = std::min(end, name.size() - 1);  // the adapter's own name may start with the prefix
  }
  return found;
}

std::string saved_name(const AdapterKey& key) {
  if (key.dict == kPromptEncoder) return "prompt_embeddings";
  if (key.dict == kModulesToSave)
    return cat(key.layer, key.rest.substr(std::min<std::size_t>(1, key.rest.size())));
  return cat(key.layer, key.dict, key.dict == "lora_magnitude_vector" ? "" : key.rest);
}

class AdapterSelector {
 public:
  AdapterSelector(const std::vector<Selected>& tensors, const std::string& adapter, const Value& config)
      : tensors_(tensors), adapter_(adapter), method_(method_of(config)), bias_(setting_of(config, "bias")) {
    std::set<std::string_view> with_base;
    std::set<std::string> others;
    for (const Selected& tensor : tensors) {
      const std::string_view name = tensor.name;
      const auto key = adapter_key(name, method_);
      if (key && key->adapter != adapter) others.emplace(key->adapter);
      if (key && key->adapter == adapter) note_adapter(*key);
      if (const std::size_t at = name.rfind("base_layer.");
          at != std::string::npos && !name.ends_with(".bias"))
        with_base.insert(layer_around(name, at));
    }
    if (!root_) {
      fail(ErrorCode::not_found, "the model has no tensor of a ", method_.type, " adapter called ",
           in_quotes(adapter),
           others.empty()
               ? ". Say which part is the model with --keys"
               : ". Choose one with --adapter: " + join(std::vector(others.begin(), others.end()), ", "));
    }
    lacks_base_ = std::ranges::any_of(layers_, [&](auto layer) { return !with_base.contains(layer); });
  }

  [[nodiscard]] std::vector<Selected> run() const {
    std::vector<Selected> kept;
    std::set<std::size_t> deltas;
    for (const Selected& tensor : tensors_) {
      if (!tensor.name.starts_with(*root_)) continue;
      const std::string_view name = std::string_view(tensor.name).substr(root_->size());
      const auto key = adapter_key(name, method_);
      if (key ? key->adapter != adapter_ : !is_saved_too(tensor.name)) continue;
      // The output layer only borrows the trained tokens of the embedding that it is tied to.
      const bool is_borrowed =
          key && key->dict == kTokensDelta && !deltas.insert(placeholder_of(tensor.tensor).array).second;
      if (is_borrowed && key->layer.ends_with("token_adapter.")) continue;
      kept.push_back(
          {cat(is_injected_ ? "base_model.model." : "", key ? saved_name(*key) : std::string(name)),
           tensor.path, tensor.tensor});
    }
    return kept;
  }

 private:
  // One layer may wrap another.
  static std::string_view layer_around(std::string_view name, std::size_t at) {
    return name.substr(0, std::min(at, name.find("base_layer.")));
  }

  void note_adapter(const AdapterKey& key) {
    const std::string_view layer = layer_around(key.layer, key.layer.size());
    if (key.dict.starts_with(method_.prefix) && key.dict != kPromptEncoder) layers_.insert(layer);
    if (key.dict != kModulesToSave && key.dict != kTokensDelta &&
        (key.dict.starts_with("lora_embedding_") || layer.ends_with("embed_tokens.") ||
         layer.ends_with("lm_head.")))
      embeddings_.insert(layer);
    if (root_) return;
    // The PeftModel may be a part of another module. Without one, the adapter was injected into the model.
    const std::size_t at = cat('.', key.layer).find(cat('.', kPeftRoot));
    is_injected_ = at == std::string::npos && key.dict != kPromptEncoder;
    root_ = is_injected_ ? "" : key.layer.substr(0, at);
  }

  // For a tensor of the base model.
  [[nodiscard]] bool is_saved_too(std::string_view name) const {
    if (name.find("original_module.") != std::string_view::npos) return false;
    if (lacks_base_) return true;  // what is frozen was left out at the save
    const std::size_t at = name.rfind("base_layer.");
    const std::string_view layer = at == std::string_view::npos ? "?" : layer_around(name, at);
    if (embeddings_.contains(layer)) return true;
    return name.ends_with(".bias") &&
           (bias_ == "all" || (bias_.ends_with("_only") && at != std::string_view::npos));
  }

  const std::vector<Selected>& tensors_;
  const std::string& adapter_;
  const PeftMethod& method_;
  std::string bias_;
  std::optional<std::string_view> root_;  // what precedes the PeftModel's own names
  bool is_injected_ = false;
  std::set<std::string_view> layers_;      // that the adapter wraps
  std::set<std::string_view> embeddings_;  // among those
  bool lacks_base_ = false;
};

}  // namespace

std::map<std::string, std::string> recorded_adapters(std::string_view tag) {
  constexpr std::string_view kLead = "OrderedDict:";
  constexpr std::string_view kKey = "ckptd.peft_configs";
  std::map<std::string, std::string> configs;
  if (!tag.starts_with(kLead) || tag.find(kKey) == std::string_view::npos) return configs;
  const Value entries = from_json(tag.substr(kLead.size()));
  for (const Value& entry : entries.as_list()) {
    if (!entry.is(Value::Kind::list) || entry.as_list().size() != 2) continue;
    const Value& path = entry.as_list()[0];
    if (!path.is(Value::Kind::string) || path.as_string() != kKey) continue;
    for (const auto& [name, text] : entry.as_list()[1].as_dict())
      configs[name.as_string()] = text.as_string();
  }
  return configs;
}

bool is_adapter_config(std::string_view config) {
  return parse_json_object(config).find("peft_type") != nullptr;
}

void select_adapter(Selection& selection, const std::string& adapter, std::string_view config) {
  selection.tensors = AdapterSelector(selection.tensors, adapter, parse_json_object(config)).run();
  require_distinct_names(selection);
}

}  // namespace ckptd::exchange
