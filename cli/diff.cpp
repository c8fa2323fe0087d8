#include <algorithm>
#include <cmath>
#include <deque>

#include "cli/cli.hpp"
#include "common/dtype.hpp"
#include "common/tree.hpp"
#include "common/tree_codec.hpp"
#include "store/chunk_reader.hpp"

namespace ckptd::cli {
namespace {

// One checkpoint, read a chunk at a time so that memory stays small.
class Side {
 public:
  Side(Disk& disk, const std::string& name)
      : manifest(read_manifest(disk, record_of(disk, find_checkpoint(disk, name, false)))),
        files_(disk, manifest.packs),
        transfers_(disk, 1) {
    std::size_t chunks = 0;
    for (const Array& array : manifest.description.arrays) {
      first_chunk_.push_back(chunks);
      chunks += round_up(array.size_bytes(), kChunkBytes) / kChunkBytes;
    }
    walk_tree(decode_tree(manifest.description), [this](const std::string& path, const Value& node) {
      if (node.is(Value::Kind::tensor)) tensors.emplace_back(path, placeholder_of(node.as_tensor()).array);
      return true;
    });
  }

  [[nodiscard]] const Array& array(std::size_t index) const { return manifest.description.arrays[index]; }
  [[nodiscard]] const Chunk& chunk(std::size_t index, std::uint64_t offset) const {
    return manifest.chunks[first_chunk_[index] + offset / kChunkBytes];
  }
  [[nodiscard]] bool has_nonfinite(std::size_t index) const {
    return std::binary_search(manifest.nonfinite_arrays.begin(), manifest.nonfinite_arrays.end(), index);
  }

  std::span<const std::byte> read(std::size_t index, std::uint64_t offset) {
    const Chunk& stored = chunk(index, offset);
    const std::size_t size = std::min<std::uint64_t>(kChunkBytes, array(index).size_bytes() - offset);
    const auto fetcher = [this](std::size_t half) {
      return ChunkFetcher(files_, transfers_, codec_,
                          buffer_.bytes().subspan(half * ChunkFetcher::kBufferBytes));
    };
    const std::byte* base = stored.base ? fetcher(1).fetch(stored.base->piece, size).data() : nullptr;
    return fetcher(0).fetch(stored.piece, size, base);
  }

  // The whole array, laid out in another order of dimensions.
  std::vector<std::byte> read_reordered(std::size_t index, const DimOrder& order) {
    const Array& stored = array(index);
    Tensor layout = Tensor::view(nullptr, stored.dtype, stored.shape);
    layout.strides = dense_strides(stored.dtype, stored.shape, order);
    std::vector<std::byte> out(stored.size_bytes());
    const Strided strided(layout, stored.order);
    for (std::uint64_t offset = 0; offset < out.size(); offset += kChunkBytes)
      strided.scatter(out.data(), offset, read(index, offset));
    return out;
  }

  Manifest manifest;
  std::vector<std::pair<std::string, std::size_t>> tensors;  // paths, with their arrays

 private:
  std::vector<std::size_t> first_chunk_;
  PackFiles files_;
  Codec codec_;
  IoBuffer buffer_{2 * ChunkFetcher::kBufferBytes};
  Transfers transfers_;
};

struct Tally {
  std::uint64_t changed = 0;
  double largest = 0;
  double squares = 0;
  std::array<std::uint64_t, 2> nans{};
  std::array<std::uint64_t, 2> infinities{};

  // An element has changed when its bits have. The sizes of differences leave out what is not finite.
  void add(DType dtype, const std::array<std::span<const std::byte>, 2>& sides) {
    const DTypeTraits& traits = traits_of(dtype);
    for (std::size_t at = 0; at < sides[0].size(); at += traits.size_bytes) {
      changed += std::memcmp(&sides[0][at], &sides[1][at], traits.size_bytes) != 0 ? 1 : 0;
      double square = 0;
      for (std::size_t lane = at; lane < at + traits.size_bytes; lane += traits.lane_bytes) {
        const std::array values{lane_value(dtype, &sides[0][lane]), lane_value(dtype, &sides[1][lane])};
        for (std::size_t side = 0; side < 2; ++side) {
          nans[side] += std::isnan(values[side]) ? 1 : 0;
          infinities[side] += std::isinf(values[side]) ? 1 : 0;
        }
        if (std::isfinite(values[0]) && std::isfinite(values[1]))
          square += (values[1] - values[0]) * (values[1] - values[0]);
      }
      squares += square;
      if (square > largest * largest) largest = std::sqrt(square);
    }
  }
};

Value compare(const std::string& path, Side& a, std::size_t in_a, Side& b, std::size_t in_b) {
  const Array& array = a.array(in_a);
  const Array& other = b.array(in_b);
  if (array.dtype != other.dtype || array.shape != other.shape) {
    const auto form = [](const Array& x) { return cat(dtype_name(x.dtype), format_shape(x.shape)); };
    return Dict{{"path", path}, {"changed", true}, {"note", cat("was ", form(array), ", is ", form(other))}};
  }
  const auto reordered =
      array.order != other.order ? b.read_reordered(in_b, array.order) : std::vector<std::byte>();
  Tally tally;
  for (std::uint64_t offset = 0; offset < array.size_bytes(); offset += kChunkBytes) {
    const bool same =
        reordered.empty() && a.chunk(in_a, offset).piece.hash == b.chunk(in_b, offset).piece.hash;
    if (same && !a.has_nonfinite(in_a)) continue;
    const auto before = a.read(in_a, offset);
    tally.add(array.dtype, {before, reordered.empty() ? b.read(in_b, offset)
                                                      : std::span(reordered).subspan(offset, before.size())});
  }
  const std::uint64_t elements = std::max<std::uint64_t>(array.size_bytes() / dtype_size(array.dtype), 1);
  return Dict{{"path", path},
              {"changed", tally.changed > 0},
              {"changed_share", static_cast<double>(tally.changed) / static_cast<double>(elements)},
              {"max_difference", tally.largest},
              {"l2_difference", std::sqrt(tally.squares)},
              {"nan", List{tally.nans[0], tally.nans[1]}},
              {"inf", List{tally.infinities[0], tally.infinities[1]}}};
}

void print(const List& results) {
  std::vector<std::vector<std::string>> rows{
      {"TENSOR", "CHANGED", "SHARE", "LARGEST", "L2", "NAN (A, B)", "INF (A, B)"}};
  for (const Value& result : results) {
    if (const Value* note = result.find("note")) {
      rows.push_back({cell(result.at("path")), cell(*note)});
      continue;
    }
    rows.push_back({cell(result.at("path")), result.at("changed").as_bool() ? "yes" : "no",
                    cat(100 * result.at("changed_share").as_real(), '%'), cell(result.at("max_difference")),
                    cell(result.at("l2_difference")), cell(result.at("nan")), cell(result.at("inf"))});
  }
  print_table(rows);
}

}  // namespace

int diff(const Arguments& arguments) {
  const auto disk = open_run(arguments.directory);
  Side a(*disk, arguments.checkpoints[0]);
  Side b(*disk, arguments.checkpoints[1]);
  std::map<std::string, std::deque<std::size_t>> unmatched;  // keys such as 1 and "1" share a path
  for (const auto& [path, array] : b.tensors) unmatched[path].push_back(array);
  List results;
  for (const auto& [path, array] : a.tensors) {
    auto& partners = unmatched[path];
    results.push_back(partners.empty() ? Dict{{"path", path}, {"changed", true}, {"note", "only in A"}}
                                       : compare(path, a, array, b, partners.front()));
    if (!partners.empty()) partners.pop_front();
  }
  for (const auto& [path, arrays] : unmatched) {
    results.insert(results.end(), arrays.size(),
                   Dict{{"path", path}, {"changed", true}, {"note", "only in B"}});
  }
  arguments.json ? print_json(results) : print(results);
  return 0;
}

}  // namespace ckptd::cli
