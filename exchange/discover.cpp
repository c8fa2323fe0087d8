// Finds out which layout a path holds, and checks its files against each other.

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include "common/state/tree.hpp"
#include "exchange/json_text.hpp"
#include "exchange/layouts.hpp"
#include "exchange/options.hpp"
#include "exchange/safetensors.hpp"
#include "exchange/source.hpp"

namespace ckptd::exchange {
namespace {

namespace fs = std::filesystem;

bool is_there(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

// The one file that says what a folder holds.
fs::path entry_file(const fs::path& folder) {
  // Only the names of the lowest priority number count. A file that is one of several stands for their index,
  // so that a missing index is reported as such.
  std::map<int, std::set<std::string>> by_priority;
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename();
    if (name == kModelFile || name == kIndexFile) {
      by_priority[0].insert(name);
    } else if (name != kSpecsFile && is_ferrotorch_file(name)) {
      by_priority[0].insert(kSpecsFile);
    } else if (name.ends_with(".safetensors.index.json") && !name.starts_with('.')) {
      by_priority[1].insert(name);
    } else if (is_huggingface_file(name)) {
      by_priority[2].insert(kIndexFile);
    } else if (name.ends_with(kSuffix) && !name.starts_with('.')) {
      by_priority[3].insert(name);
    }
  }
  if (error) throw SystemError(error.value(), cat("cannot list ", in_quotes(folder.native())));
  const auto names = by_priority.empty() ? std::set<std::string>() : by_priority.begin()->second;
  if (names.size() == 1) return folder / *names.begin();
  if (names.size() > 1) {
    fail(ErrorCode::invalid_argument, in_quotes(folder.native()),
         " holds several sets of weights. Name one: ", join(std::vector(names.begin(), names.end()), ", "));
  }
  for (const char* name : {".metadata", "pytorch_model.bin", "pytorch_model.bin.index.json"}) {
    if (!is_there(folder / name)) continue;
    fail(ErrorCode::invalid_argument, in_quotes(folder.native()),
         " holds PyTorch's own files. Python imports those: ckptd.import_checkpoint(RUN, SOURCE)");
  }
  fail(ErrorCode::not_found, in_quotes(folder.native()), " holds no safetensors file",
       is_there(folder / "run.json") ? ", but a run. Give the run first, then the files to import"
                                     : ". Name the folder that has the weights");
}

class Discovery {
 public:
  Source run(const fs::path& path) {
    std::error_code ignored;
    const fs::path entry = fs::is_directory(path, ignored) ? entry_file(path) : path;
    source_.origin = path;
    folder_ = entry.parent_path();
    if (entry.extension() != ".json") {
      read_single(entry);
    } else {
      const std::string text = InputFile(entry).read_text();
      const bool per_rank = parse_file(entry, [&] {
        const Value json = parse_json_object(text);
        return json.find("weight_map") == nullptr &&
               (entry.filename() == kSpecsFile || json.find("tensor_specs") != nullptr);
      });
      per_rank ? read_ranks(entry, text) : read_shards(entry, text);
    }
    join_complex_pairs();
    restore_ties();
    source_.tree = std::move(tensors_);
    return std::move(source_);
  }

 private:
  struct Found {
    std::size_t file;
    StoredTensor stored;

    [[nodiscard]] std::string form() const {
      return cat(dtype_name(stored.dtype), format_shape(stored.shape));
    }
  };

  std::vector<Found> open(const fs::path& path) {
    const InputFile& file = source_.files.emplace_back(path);
    const std::string lead = file.read_start(kLeadBytes);
    const std::string start =
        file.read_start(parse_file(path, [&] { return header_size(lead, file.size_bytes()); }));
    Header header = parse_file(path, [&] { return parse_header(start, file.size_bytes()); });
    metadata_.merge(header.metadata);
    std::vector<Found> found;
    for (StoredTensor& stored : header.tensors)
      found.push_back({source_.files.size() - 1, std::move(stored)});
    return found;
  }

  [[nodiscard]] const std::string& path_of(const Found& found) const {
    return source_.files[found.file].path();
  }

  Tensor whole(const Found& found) {
    const auto& [name, dtype, shape, at] = found.stored;
    return source_.add(name, dtype, shape, {{found.file, at, {Shape(shape.size()), shape}}});
  }

  void put(const std::string& name, Value tensor) {
    positions_.emplace(name, tensors_.size());
    tensors_.emplace_back(name, std::move(tensor));
  }

  void read_single(const fs::path& path) {
    source_.format = kSafetensors;
    for (const Found& found : open(path)) put(found.stored.name, whole(found));
    const std::string name = path.filename();
    if (name != kModelFile && (is_huggingface_file(name) || is_ferrotorch_file(name)))
      source_.notes.push_back(cat(name, " is one file of several. Name its folder to import them all"));
  }

  void read_shards(const fs::path& index, const std::string& text) {
    source_.format = kHuggingFace;
    const WeightMap weights = parse_file(index, [&] { return parse_index(text); });
    const std::map<std::string, std::string> file_of(weights.begin(), weights.end());
    std::set<std::string> opened;
    std::map<std::string, Tensor> tensors;
    for (const auto& [name, file] : weights) {
      if (!opened.insert(file).second) continue;
      for (const Found& found : open(folder_ / file)) {
        const auto listed = file_of.find(found.stored.name);
        if (listed == file_of.end() || listed->second != file) {
          refuse_file(index, cat(in_quotes(file), " holds tensor ", path_label(found.stored.name),
                                 ", which the index does not list for that file"));
        }
        tensors.emplace(found.stored.name, whole(found));
      }
    }
    for (const auto& [name, file] : weights) {
      const auto tensor = tensors.find(name);
      if (tensor == tensors.end())
        refuse_file(index,
                    cat("it puts tensor ", path_label(name), " in ", in_quotes(file), ", which lacks it"));
      put(name, std::move(tensor->second));
    }
  }

  void read_ranks(const fs::path& path, const std::string& text) {
    source_.format = kFerrotorch;
    const RankSpecs specs = parse_file(path, [&] { return parse_specs(text); });
    std::map<std::string, std::vector<Found>> parts;
    for (std::size_t rank = 0; rank < specs.num_ranks; ++rank) {
      for (Found& found : open(folder_ / rank_file(rank)))
        parts[found.stored.name].push_back(std::move(found));
    }
    for (const TensorSpec& spec : specs.tensors) {
      const auto found = parts.find(spec.name);
      if (found == parts.end()) refuse_file(path, cat("no rank's file holds tensor ", path_label(spec.name)));
      std::vector<Slice> slices = slices_of(spec, found->second);
      const DType dtype = found->second[0].stored.dtype;
      put(spec.name, parse_file(path, [&] {
            return source_.add(spec.name, dtype, spec.full_shape, std::move(slices));
          }));
      parts.erase(found);
    }
    for (const auto& [name, copies] : parts) put(name, replicated(path, copies));
    if (const std::string extra = rank_file(specs.num_ranks); is_there(folder_ / extra))
      source_.notes.push_back(cat(extra, " was not read, since num_ranks is ", specs.num_ranks));
  }

  std::vector<Slice> slices_of(const TensorSpec& spec, const std::vector<Found>& parts) {
    const std::string what = "tensor " + path_label(spec.name);
    std::vector<Slice> slices;
    Box box{Shape(spec.full_shape.size()), spec.full_shape};
    auto part = parts.begin();
    for (std::size_t rank = 0; rank < spec.shard_sizes.size(); ++rank) {
      box.shape[spec.shard_dim] = spec.shard_sizes[rank];
      if (part == parts.end() || part->file != rank) {
        if (box.volume() > 0) refuse_file(source_.files[rank].path(), "it lacks " + what);
      } else {
        // ferrotorch gives a flattened parameter one dimension, whatever shape its shards have.
        const bool flat = box.shape.size() == 1 && Box{{}, part->stored.shape}.volume() == box.volume();
        if (part->stored.dtype != parts[0].stored.dtype || (part->stored.shape != box.shape && !flat)) {
          refuse_file(path_of(*part),
                      cat(what, " is ", part->form(), " there, but its spec and the other ranks need ",
                          dtype_name(parts[0].stored.dtype), format_shape(box.shape)));
        }
        slices.push_back({rank, part->stored.at, box});
        ++part;
      }
      box.offset[spec.shard_dim] += spec.shard_sizes[rank];
    }
    return slices;
  }

  // A tensor without a spec must be whole, and so the same wherever it is.
  Tensor replicated(const fs::path& specs, const std::vector<Found>& copies) {
    Tensor first = whole(copies[0]);
    for (const Found& copy : std::span(copies).subspan(1)) {
      if (source_.have_same_bits(first, whole(copy))) continue;
      refuse_file(specs,
                  cat("it has no spec for tensor ", path_label(copy.stored.name), ", which differs between ",
                      rank_file(copies[0].file), " and ", rank_file(copy.file)));
    }
    return first;
  }

  void join_complex_pairs() {
    for (auto& [name, value] : tensors_) {
      Tensor tensor = value.as_tensor();
      if (!metadata_.contains(cat(kComplexMark, name.as_string())) || tensor.shape.empty() ||
          tensor.shape.back() != 2 || (tensor.dtype != DType::float16 && tensor.dtype != DType::float64))
        continue;
      tensor.dtype = tensor.dtype == DType::float16 ? DType::complex32 : DType::complex128;
      tensor.shape.pop_back();
      value = std::move(tensor);
    }
  }

  void tie(const std::string& name, const std::string& stored) {
    if (const auto found = positions_.find(stored); found != positions_.end() && !positions_.contains(name))
      put(name, tensors_[found->second].second);
  }

  void restore_ties() {
    // This is how safetensors' own `save_model` records the names that it drops.
    for (const auto& [name, stored] : metadata_) {
      if (name != "format" && !name.starts_with(kComplexMark)) tie(name, stored);
    }
    // `save_pretrained` records nothing, but a language model's config tells the commonest tie.
    std::vector<std::string> embeddings;
    for (const auto& [name, position] : positions_) {
      if (name.find("lm_head") != std::string::npos) return;
      if (name.ends_with(".embed_tokens.weight") || name.ends_with(".wte.weight")) embeddings.push_back(name);
    }
    if (embeddings.size() == 1 && config_ties_the_head()) tie("lm_head.weight", embeddings[0]);
  }

  bool config_ties_the_head() {
    const fs::path path = folder_ / kConfigFile;
    if (!is_there(path)) return false;
    const std::string text = InputFile(path).read_text();
    const Value config = parse_file(path, [&] { return parse_json_object(text); });
    const Value* tied = config.find("tie_word_embeddings");
    const Value* classes = config.find("architectures");
    if (classes == nullptr || (tied != nullptr && tied->is(Value::Kind::boolean) && !tied->as_bool()))
      return false;
    const std::string names = value_text(*classes);
    return names.find("ForCausalLM") != std::string::npos || names.find("LMHeadModel") != std::string::npos;
  }

  Source source_;
  fs::path folder_;
  Dict tensors_;
  std::map<std::string, std::size_t> positions_;
  std::map<std::string, std::string> metadata_;
};

}  // namespace

Source discover_source(const std::string& path) { return Discovery().run(path); }

}  // namespace ckptd::exchange
