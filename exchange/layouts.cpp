#include "exchange/layouts.hpp"

#include <algorithm>
#include <filesystem>

#include "common/os/fail.hpp"
#include "common/state/json.hpp"
#include "common/state/strides.hpp"
#include "common/state/tree.hpp"
#include "exchange/json_text.hpp"
#include "exchange/options.hpp"

namespace ckptd::exchange {
namespace {

std::string five_digits(std::size_t number) {
  const std::string digits = cat(number);
  return std::string(5 - std::min<std::size_t>(digits.size(), 5), '0') + digits;
}

// In the pattern, '#' stands for a number.
bool matches(std::string_view name, std::string_view pattern) {
  for (const char wanted : pattern) {
    const std::size_t digits = std::min(name.find_first_not_of("0123456789"), name.size());
    if (wanted == '#' ? digits == 0 : !name.starts_with(wanted)) return false;
    name.remove_prefix(wanted == '#' ? digits : 1);
  }
  return name.empty();
}

bool stays_inside(const std::filesystem::path& path) {
  return !path.empty() && path.is_relative() && path.native().find('\0') == std::string::npos &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

std::string json_of(const Shape& counts) { return to_json(List(counts.begin(), counts.end())); }

TensorSpec parse_spec(const std::string& name, const Value& entry, std::size_t num_ranks) {
  const std::string what = "tensor " + path_label(name);
  TensorSpec spec{
      name, counts_of(member(entry, "full_shape", what), "the full_shape of " + what),
      static_cast<std::size_t>(count_of(member(entry, "shard_dim", what), "the shard_dim of " + what)),
      counts_of(member(entry, "shard_sizes", what), "the shard_sizes of " + what)};
  checked_size_bytes(DType::uint8, spec.full_shape);
  if (spec.shard_dim >= spec.full_shape.size()) {
    fail(ErrorCode::corrupt, what, " has shard_dim ", spec.shard_dim, ", but its full_shape is ",
         format_shape(spec.full_shape));
  }
  if (spec.shard_sizes.size() != num_ranks)
    fail(ErrorCode::corrupt, what, " has ", spec.shard_sizes.size(), " shard_sizes for ", num_ranks,
         " ranks");
  std::int64_t left = spec.full_shape[spec.shard_dim];
  for (const std::int64_t size : spec.shard_sizes) left = left < 0 ? left : left - size;
  if (left != 0) {
    fail(ErrorCode::corrupt, "the shard_sizes of ", what, " do not add up to ",
         spec.full_shape[spec.shard_dim]);
  }
  return spec;
}

}  // namespace

std::string shard_file(std::size_t index, std::size_t count) {
  if (count == 1) return kModelFile;
  return cat("model-", five_digits(index + 1), "-of-", five_digits(count), kSuffix);
}

std::string rank_file(std::size_t rank) { return cat("rank_", rank, kSuffix); }

bool is_huggingface_file(std::string_view name) {
  return name == kModelFile || name == kIndexFile || matches(name, "model-#-of-#.safetensors");
}

bool is_ferrotorch_file(std::string_view name) {
  return name == kSpecsFile || matches(name, "rank_#.safetensors");
}

WeightMap parse_index(std::string_view bytes) {
  const Value json = parse_json_object(bytes);
  WeightMap weights;
  for (const auto& [key, value] : entries_of(member(json, "weight_map", "it"), "weight_map")) {
    const std::string what = "tensor " + path_label(key.as_string());
    const std::filesystem::path file = text_of(value, "the file of " + what);
    if (!stays_inside(file)) {
      fail(ErrorCode::invalid_argument, "it puts ", what, " in ", in_quotes(file.native()),
           ", which is not a file within its folder. Move the file there, and correct the index");
    }
    weights.emplace_back(key.as_string(), file.lexically_normal());
  }
  return weights;
}

std::string encode_index(const WeightMap& weights, std::uint64_t total_bytes) {
  std::vector<std::string> lines;
  for (const auto& [name, file] : weights) lines.push_back(cat("\n    ", to_json(name), ": ", to_json(file)));
  return cat("{\n  \"metadata\": {\"total_size\": ", total_bytes, "},\n  \"weight_map\": {", join(lines, ","),
             "\n  }\n}\n");
}

RankSpecs parse_specs(std::string_view bytes) {
  const Value json = parse_json_object(bytes);
  RankSpecs specs{static_cast<std::size_t>(count_of(member(json, "num_ranks", "it"), "num_ranks"))};
  if (specs.num_ranks == 0 || specs.num_ranks > kMostRanks)
    fail(ErrorCode::corrupt, "num_ranks must be from 1 to ", kMostRanks, ", not ", specs.num_ranks);
  for (const auto& [name, entry] : entries_of(member(json, "tensor_specs", "it"), "tensor_specs"))
    specs.tensors.push_back(parse_spec(name.as_string(), entry, specs.num_ranks));
  return specs;
}

std::string encode_specs(const RankSpecs& specs) {
  std::vector<std::string> lines;
  for (const TensorSpec& spec : specs.tensors) {
    lines.push_back(cat("\n    ", to_json(spec.name), R"(: {"full_shape": )", json_of(spec.full_shape),
                        R"(, "shard_dim": )", spec.shard_dim, R"(, "shard_sizes": )",
                        json_of(spec.shard_sizes), '}'));
  }
  return cat("{\n  \"num_ranks\": ", specs.num_ranks, ",\n  \"tensor_specs\": {", join(lines, ","),
             "\n  }\n}\n");
}

}  // namespace ckptd::exchange
