#include "exchange/export.hpp"

#include <algorithm>
#include <numeric>

#include "ckptd/shards.hpp"
#include "common/state/tree.hpp"
#include "exchange/batch.hpp"
#include "exchange/input.hpp"
#include "exchange/json_text.hpp"
#include "exchange/layouts.hpp"
#include "exchange/safetensors.hpp"
#include "exchange/staging.hpp"
#include "libclient/session/opening.hpp"

namespace ckptd::exchange {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kDefaultShardBytes = 5'000'000'000;

// Where a range of a tensor's split dimension goes.
struct Placement {
  std::size_t file;
  std::uint64_t at;
  Range range;
};

struct Item {
  Selected selected;
  std::vector<std::string> aliases;
  std::optional<std::size_t> split_dim;  // without one, each of its files gets all of it
  std::vector<Placement> placements;

  [[nodiscard]] Box whole() const { return box_of(selected.tensor); }
  [[nodiscard]] Box box(const Range& range) const {
    Box out = whole();
    if (split_dim)
      std::tie(out.offset[*split_dim], out.shape[*split_dim]) = std::pair(range.offset, range.size);
    return out;
  }
  [[nodiscard]] bool goes_as_pairs() const {
    return selected.tensor.dtype == DType::complex32 || selected.tensor.dtype == DType::complex128;
  }
  [[nodiscard]] StoredTensor stored(Shape shape) const {
    const DType dtype = selected.tensor.dtype;
    if (!goes_as_pairs()) return {selected.name, dtype, std::move(shape)};
    shape.push_back(2);
    return {selected.name, dtype == DType::complex32 ? DType::float16 : DType::float64, std::move(shape)};
  }
};

std::span<const std::byte> bytes_of(const std::string& text) { return std::as_bytes(std::span(text)); }

// Without a byte-order mark, which Python's JSON reader refuses.
std::string read_config(const std::string& path) {
  const std::string text = InputFile(path).read_text();
  parse_file(path, [&text] { return parse_json_object(text); });
  return decode_text(text);
}

class Exporter {
 public:
  Exporter(const Assembly& assembly, const ExportOptions& options, const OnProgress& on_progress)
      : assembly_(assembly), options_(options), on_progress_(on_progress), batch_(assembly) {
    out_.format = format_of(options);
    const fs::path output = absolute_path(options.output);
    out_.folder = out_.format == kSafetensors ? output.parent_path() : output;
    choose_tensors();
    if (out_.format == kFerrotorch) {
      plan_ranks();
    } else if (out_.format == kHuggingFace) {
      plan_shards(options.max_shard_bytes.value_or(kDefaultShardBytes));
    } else {
      plan_shards(UINT64_MAX);
      out_.files = {output.filename()};
    }
  }

  Exported run() {
    // What a reader opens first gets its name last.
    const std::string config = config_to_write();
    if (!config.empty()) out_.files.insert(out_.files.begin(), kConfigFile);
    Staging::Plan plan{out_.folder, out_.files, {}, options_.overwrite};
    if (out_.format != kSafetensors)
      plan.is_stale = out_.format == kHuggingFace ? is_huggingface_file : is_ferrotorch_file;
    Staging staging(std::move(plan));
    if (!config.empty()) staging.write(0, 0, bytes_of(config));
    if (!index_.empty()) staging.write(out_.files.size() - 1, 0, bytes_of(index_));
    for (std::size_t index = 0; index < contents_.size(); ++index)
      write_header(staging, index, config.empty() ? index : index + 1);
    for (const Item& item : items_) write_tensor(staging, item);
    flush(staging);
    staging.publish([this] { poll(); });
    return std::move(out_);
  }

 private:
  struct Pending {
    std::size_t file;
    std::uint64_t at;
    std::span<const std::byte> bytes;
  };

  void choose_tensors() {
    Selection selection = select_tensors(assembly_.merged, options_.keys, out_.format == kHuggingFace);
    out_.left_out = std::move(selection.left_out);
    out_.notes = std::move(selection.notes);
    const bool untie = options_.untie || out_.format == kFerrotorch;
    std::map<std::size_t, std::size_t> first_items;
    for (Selected& selected : selection.tensors) {
      const std::size_t whole = placeholder_of(selected.tensor).array;
      const auto [first, added] = first_items.try_emplace(whole, items_.size());
      if (!added && !untie && selected.name != "format") {
        items_[first->second].aliases.push_back(selected.name);
        out_.tied[selected.name] = items_[first->second].selected.name;
        continue;
      }
      check_whole(selected);
      out_.size_bytes += selected.tensor.size_bytes();
      if (const Item& item = items_.emplace_back(Item{std::move(selected)}); item.goes_as_pairs()) {
        out_.notes.push_back(cat("safetensors has no ", dtype_name(item.selected.tensor.dtype), ", so ",
                                 path_label(item.selected.name), " is stored as pairs of reals"));
      }
    }
    out_.tensors = items_.size();
  }

  void check_whole(const Selected& selected) const {
    try {
      assembly_.check(placeholder_of(selected.tensor).array, box_of(selected.tensor));
    } catch (const StateMismatch& mismatch) {
      fail(ErrorCode::mismatch, "cannot export a whole tensor: ", join(mismatch.differences(), "; "),
           ". Leave it out with --keys");
    }
  }

  void plan_shards(std::uint64_t max_bytes) {
    std::uint64_t used_bytes = 0;
    for (std::size_t index = 0; index < items_.size(); ++index) {
      const std::uint64_t size = items_[index].selected.tensor.size_bytes();
      if (contents_.empty() || (used_bytes > 0 && size > 0 && used_bytes + size > max_bytes)) {
        contents_.emplace_back();
        used_bytes = 0;
      }
      contents_.back().push_back(index);
      used_bytes += size;
    }
    WeightMap weights;
    for (std::size_t file = 0; file < contents_.size(); ++file) {
      out_.files.push_back(shard_file(file, contents_.size()));
      for (const std::size_t index : contents_[file])
        weights.emplace_back(items_[index].selected.name, out_.files.back());
    }
    if (contents_.size() == 1) return;
    out_.files.emplace_back(kIndexFile);
    index_ = encode_index(weights, out_.size_bytes);
  }

  void plan_ranks() {
    RankSpecs specs{options_.ranks.value_or(assembly_.parts().size())};
    const auto ranks = static_cast<std::int64_t>(specs.num_ranks);
    const DType dtype = items_[0].selected.tensor.dtype;
    bool loadable = dtype == DType::float32 || dtype == DType::float64;
    for (Item& item : items_) {
      const Shape& shape = item.selected.tensor.shape;
      loadable = loadable && item.selected.tensor.dtype == dtype;
      if (shape.empty()) continue;
      const std::size_t dim =
          options_.shard_dim.value_or(0) < shape.size() ? options_.shard_dim.value_or(0) : 0;
      item.split_dim = dim;
      TensorSpec& spec =
          specs.tensors.emplace_back(TensorSpec{item.selected.name, item.stored(shape).shape, dim});
      for (std::int64_t rank = 0; rank < ranks; ++rank)
        spec.shard_sizes.push_back(even_split(shape[dim], ranks, rank).size);
    }
    if (specs.tensors.size() < items_.size()) {
      out_.notes.push_back(cat("scalars cannot be split, so each rank's file has all ",
                               items_.size() - specs.tensors.size(), " of them, and ", kSpecsFile, " none"));
    }
    if (!loadable)
      out_.notes.emplace_back(
          "ferrotorch's own loader takes only tensors that are all float32 or all float64");
    std::vector<std::size_t> all(items_.size());
    std::iota(all.begin(), all.end(), 0);
    contents_.assign(specs.num_ranks, all);
    for (std::size_t rank = 0; rank < specs.num_ranks; ++rank) out_.files.push_back(rank_file(rank));
    out_.files.emplace_back(kSpecsFile);
    index_ = encode_specs(specs);
  }

  std::string config_to_write() {
    std::error_code ignored;
    const fs::path beside = out_.folder / kConfigFile;
    const bool has_one = fs::is_regular_file(beside, ignored);
    if (!options_.config_file.empty()) {
      std::string text = read_config(options_.config_file);
      if (!has_one || InputFile(beside).read_text() != text) return text;
    } else if (!has_one && out_.format == kHuggingFace) {
      out_.notes.push_back(
          cat("from_pretrained also needs a ", kConfigFile, " there. Copy one in, or pass --config"));
    }
    return {};
  }

  void write_header(Staging& staging, std::size_t index, std::size_t file) {
    Header header{{}, {{"format", "pt"}}};
    for (const std::size_t number : contents_[index]) {
      Item& item = items_[number];
      const Range range =
          item.split_dim ? even_split(item.selected.tensor.shape[*item.split_dim], contents_.size(), index)
                         : Range{};
      item.placements.push_back({file, 0, range});
      header.tensors.push_back(item.stored(item.box(range).shape));
      for (const std::string& alias : item.aliases) header.metadata[alias] = item.selected.name;
      if (item.goes_as_pairs()) header.metadata[cat(kComplexMark, item.selected.name)] = "pairs";
    }
    staging.write(file, 0, bytes_of(encode_header(header)));
    for (std::size_t i = 0; i < header.tensors.size(); ++i)
      items_[contents_[index][i]].placements.back().at = header.tensors[i].at;
    poll();
  }

  // Slab by slab for all its files together, so that the checkpoint is read once however it is split.
  void write_tensor(Staging& staging, const Item& item) {
    const Tensor& tensor = item.selected.tensor;
    if (tensor.size_bytes() == 0) return;
    std::vector<Placement> next = item.placements;
    for_each_slab(tensor.dtype, item.whole(), Batch::kBytes / 2, [&](const Box& slab) {
      for (Placement& placement : next) {
        const auto part = intersect(slab, item.box(placement.range));
        if (!part) continue;
        if (!batch_.has_room(part->volume() * dtype_size(tensor.dtype))) flush(staging);
        pending_.push_back({placement.file, placement.at, batch_.add(tensor, *part)});
        placement.at += pending_.back().bytes.size();
      }
    });
  }

  void flush(Staging& staging) {
    batch_.read([this] { poll(); });
    std::stable_sort(pending_.begin(), pending_.end(),
                     [](const Pending& a, const Pending& b) { return a.file < b.file; });
    for (const auto& [file, at, bytes] : std::exchange(pending_, {})) {
      staging.write(file, at, bytes);
      done_bytes_ += bytes.size();
      poll();
    }
  }

  void poll() const { on_progress_(done_bytes_, out_.size_bytes); }

  const Assembly& assembly_;
  const ExportOptions& options_;
  const OnProgress& on_progress_;
  Exported out_;
  std::vector<Item> items_;
  std::vector<std::vector<std::size_t>> contents_;  // the items of each safetensors file
  std::string index_;                               // the JSON that ties them together, if any
  Batch batch_;
  std::vector<Pending> pending_;
  std::uint64_t done_bytes_ = 0;
};

}  // namespace

std::string format_of(const ExportOptions& options) {
  const bool by_rank = options.ranks || options.shard_dim;
  std::string format = options.format;
  if (format.empty())
    format = options.output.ends_with(kSuffix) ? kSafetensors : by_rank ? kFerrotorch : kHuggingFace;
  if (by_rank && format != kFerrotorch)
    fail(ErrorCode::invalid_argument, "--ranks and --shard-dim are for a ferrotorch folder, not for ",
         format);
  if (options.max_shard_bytes && format != kHuggingFace)
    fail(ErrorCode::invalid_argument, "--max-shard-size is for a huggingface folder, not for ", format);
  const std::string extension = fs::path(options.output).extension();
  for (const char* other :
       {".pt", ".pth", ".bin", ".ckpt", ".npz", ".gguf", ".onnx", ".json", ".safetensor"}) {
    if (extension != other || !options.format.empty()) continue;
    fail(ErrorCode::invalid_argument, "ckpt writes no ", other, " files. End the name with ", kSuffix,
         ", name a folder, or pass --format");
  }
  return format;
}

Exported export_checkpoint(Disk& disk, const Record& record, const ExportOptions& options,
                           const OnProgress& on_progress) {
  const std::size_t ranks = record.size_of_job();
  if (options.from_rank && *options.from_rank >= ranks)
    fail(ErrorCode::invalid_argument, "--from-rank must be below the checkpoint's number of ranks, ", ranks);
  const Assembly assembly = open_whole(disk, record, options.from_rank);
  return Exporter(assembly, options, on_progress).run();
}

}  // namespace ckptd::exchange
