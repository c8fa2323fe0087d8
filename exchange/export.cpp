#include "exchange/export.hpp"

#include <algorithm>
#include <numeric>

#include "ckptd/shards.hpp"
#include "common/state/tree.hpp"
#include "exchange/contents.hpp"
#include "exchange/layouts.hpp"
#include "exchange/peft.hpp"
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
  Conversion conversion;
  std::vector<std::string> aliases;
  std::optional<std::size_t> split_dim;  // without one, each of its files gets all of it
  std::vector<Placement> placements;

  [[nodiscard]] std::uint64_t size_bytes() const { return whole().volume() * dtype_size(conversion.dtype); }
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
    const DType dtype = conversion.dtype;
    if (!goes_as_pairs()) return {selected.name, dtype, std::move(shape)};
    shape.push_back(2);
    return {selected.name, real_dtype(dtype), std::move(shape)};
  }
};

std::span<const std::byte> bytes_of(const std::string& text) { return std::as_bytes(std::span(text)); }

class Exporter {
 public:
  Exporter(std::span<const Assembly> states, const ExportOptions& options, const OnProgress& on_progress)
      : options_(options), on_progress_(on_progress), converter_(states) {
    out_.format = format_of(options);
    const fs::path output = absolute_path(options.output);
    out_.folder = out_.format == kSafetensors ? output.parent_path() : output;
    Contents contents = choose_contents(states, options, out_.format, out_.folder);
    out_.format = contents.format;
    config_ = std::move(contents.config);
    make_items(contents);
    if (out_.format == kFerrotorch) {
      plan_ranks(options.ranks.value_or(states.back().parts().size()));
    } else if (out_.format == kHuggingFace) {
      plan_shards(options.max_shard_bytes.value_or(kDefaultShardBytes));
    } else {
      plan_shards(UINT64_MAX);
      out_.files = {out_.format == kPeft ? kAdapterFile : output.filename()};
    }
  }

  Exported run() {
    // What a reader opens first gets its name last.
    if (!config_.empty())
      out_.files.insert(out_.files.begin(), out_.format == kPeft ? kAdapterConfigFile : kConfigFile);
    Staging::Plan plan{out_.folder, out_.files, {}, options_.overwrite};
    if (out_.format == kHuggingFace) plan.is_stale = is_huggingface_file;
    if (out_.format == kFerrotorch) plan.is_stale = is_ferrotorch_file;
    Staging staging(std::move(plan));
    if (!config_.empty()) staging.write(0, 0, bytes_of(config_));
    if (!index_.empty()) staging.write(out_.files.size() - 1, 0, bytes_of(index_));
    for (std::size_t index = 0; index < contents_.size(); ++index)
      write_header(staging, index, config_.empty() ? index : index + 1);
    for (const Item& item : items_) write_tensor(staging, item);
    flush(staging);
    staging.publish([this] { poll(); });
    if (const std::uint64_t count = converter_.overflows(); count > 0) {
      out_.notes.push_back(cat(count, count == 1 ? " number was" : " numbers were", " too large for ",
                               options_.dtype, ", and became infinite"));
    }
    return std::move(out_);
  }

 private:
  struct Pending {
    std::size_t file;
    std::uint64_t at;
    std::span<const std::byte> bytes;
  };

  void make_items(Contents& contents) {
    out_.left_out = std::move(contents.selection.left_out);
    out_.notes = std::move(contents.selection.notes);
    const bool untie = options_.untie || out_.format == kFerrotorch || out_.format == kPeft;
    std::map<std::vector<std::size_t>, std::size_t> first_items;
    for (std::size_t index = 0; index < contents.conversions.size(); ++index) {
      Selected& selected = contents.selection.tensors[index];
      std::vector<std::size_t> wholes;
      for (const Tensor& version : contents.conversions[index].versions)
        wholes.push_back(placeholder_of(version).array);
      const auto [first, added] = first_items.try_emplace(std::move(wholes), items_.size());
      if (!added && !untie && selected.name != "format") {
        items_[first->second].aliases.push_back(selected.name);
        out_.tied[selected.name] = items_[first->second].selected.name;
        continue;
      }
      const Item& item =
          items_.emplace_back(Item{std::move(selected), std::move(contents.conversions[index])});
      out_.size_bytes += item.size_bytes();
      if (item.goes_as_pairs()) {
        out_.notes.push_back(cat("safetensors has no ", dtype_name(item.selected.tensor.dtype), ", so ",
                                 path_label(item.selected.name), " is stored as pairs of reals"));
      }
    }
    out_.tensors = items_.size();
  }

  void plan_shards(std::uint64_t max_bytes) {
    std::uint64_t used_bytes = 0;
    for (std::size_t index = 0; index < items_.size(); ++index) {
      const std::uint64_t size = items_[index].size_bytes();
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

  void plan_ranks(std::size_t count) {
    RankSpecs specs{count};
    const auto ranks = static_cast<std::int64_t>(specs.num_ranks);
    const DType dtype = items_[0].conversion.dtype;
    bool loadable = dtype == DType::float32 || dtype == DType::float64;
    for (Item& item : items_) {
      const Shape& shape = item.selected.tensor.shape;
      loadable = loadable && item.conversion.dtype == dtype;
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
    for_each_slab(tensor.dtype, item.whole(), Converter::slab_bytes(item.conversion), [&](const Box& slab) {
      for (Placement& placement : next) {
        const auto part = intersect(slab, item.box(placement.range));
        if (!part) continue;
        if (!converter_.has_room(item.conversion, *part)) flush(staging);
        pending_.push_back({placement.file, placement.at, converter_.add(item.conversion, *part)});
        placement.at += pending_.back().bytes.size();
      }
    });
  }

  void flush(Staging& staging) {
    converter_.read([this] { poll(); });
    std::stable_sort(pending_.begin(), pending_.end(),
                     [](const Pending& a, const Pending& b) { return a.file < b.file; });
    for (const auto& [file, at, bytes] : std::exchange(pending_, {})) {
      staging.write(file, at, bytes);
      done_bytes_ += bytes.size();
      poll();
    }
  }

  void poll() const { on_progress_(done_bytes_, out_.size_bytes); }

  const ExportOptions& options_;
  const OnProgress& on_progress_;
  Exported out_;
  std::vector<Item> items_;
  std::vector<std::vector<std::size_t>> contents_;  // the items of each safetensors file
  std::string index_;                               // the JSON that ties them together, if any
  std::string config_;
  Converter converter_;
  std::vector<Pending> pending_;
  std::uint64_t done_bytes_ = 0;
};

}  // namespace

std::string format_of(const ExportOptions& options) {
  const bool by_rank = options.ranks || options.shard_dim;
  std::string format = options.format;
  const char* folder = by_rank ? kFerrotorch : options.adapter.empty() ? kHuggingFace : kPeft;
  if (format.empty()) format = options.output.ends_with(kSuffix) ? kSafetensors : folder;
  if (by_rank && format != kFerrotorch)
    fail(ErrorCode::invalid_argument, "--ranks and --shard-dim are for a ferrotorch folder, not for ",
         format);
  if (options.max_shard_bytes && format != kHuggingFace)
    fail(ErrorCode::invalid_argument, "--max-shard-size is for a huggingface folder, not for ", format);
  if (!options.adapter.empty() && format != kPeft)
    fail(ErrorCode::invalid_argument, "--adapter is for a peft folder, not for ", format);
  const std::string extension = fs::path(options.output).extension();
  for (const char* other :
       {".pt", ".pth", ".bin", ".ckpt", ".npz", ".gguf", ".onnx", ".json", ".safetensor"}) {
    if (extension != other || !options.format.empty()) continue;
    fail(ErrorCode::invalid_argument, "ckpt writes no ", other, " files. End the name with ", kSuffix,
         ", name a folder, or pass --format");
  }
  return format;
}

Exported export_states(std::span<const Assembly> states, const ExportOptions& options,
                       const OnProgress& on_progress) {
  return Exporter(states, options, on_progress).run();
}

Exported export_checkpoints(Disk& disk, std::span<const Record> records, const ExportOptions& options,
                            const OnProgress& on_progress) {
  std::vector<Assembly> states;
  states.reserve(records.size());
  for (const Record& record : records) {
    states.push_back(open_whole(disk, record, options.from_rank));
    on_progress(0, 0);
  }
  return export_states(states, options, on_progress);
}

}  // namespace ckptd::exchange
