#include "exchange/safetensors.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "common/os/fail.hpp"
#include "common/os/limits.hpp"
#include "common/state/dtype.hpp"
#include "common/state/json.hpp"
#include "common/state/strides.hpp"
#include "common/state/tree.hpp"
#include "exchange/json_text.hpp"

namespace ckptd::exchange {
namespace {

constexpr std::size_t kLengthBytes = 8;
constexpr std::uint64_t kMostHeaderBytes = 100'000'000;  // the reference reader's limit
constexpr std::string_view kMetadata = "__metadata__";

// The format's name for each DType, in that enum's order.
constexpr std::array<std::string_view, kDTypeCount> kNames{
    "BOOL", "U8",  "I8", "U16", "I16", "U32",     "I32",         "U64",     "I64",         "F16",     "BF16",
    "F32",  "F64", "",   "C64", "",    "F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2", "F8_E5M2FNUZ", "F8_E8M0", "F4"};

void refuse_other_formats(std::string_view lead) {
  if (lead.starts_with("version https://git-lfs"))
    fail(ErrorCode::invalid_argument, "it is only a Git LFS pointer. Fetch the file with `git lfs pull`");
  if (lead.starts_with("PK\x03\x04") || lead.starts_with("\x80\x02\x8a\x0a")) {
    fail(ErrorCode::invalid_argument,
         "it looks like a file from torch.save. Python imports those: ckptd.import_checkpoint(RUN, SOURCE)");
  }
}

struct Extent {
  std::uint64_t begin;
  std::uint64_t end;
  std::size_t tensor;
  auto operator<=>(const Extent&) const = default;
};

StoredTensor parse_tensor(const std::string& name, const Value& entry, Extent& extent) {
  const std::string what = "tensor " + path_label(name);
  const std::string& dtype = text_of(member(entry, "dtype", what), "the dtype of " + what);
  const auto* known = std::find(kNames.begin(), kNames.end(), dtype);
  if (dtype.empty() || known == kNames.end()) {
    fail(ErrorCode::invalid_argument, what, " has the dtype ", path_label(dtype),
         ", which ckptd does not know. Convert it");
  }
  StoredTensor tensor{name, static_cast<DType>(known - kNames.begin()),
                      counts_of(member(entry, "shape", what), "the shape of " + what)};
  // The format counts four-bit values, and ckptd their pairs.
  if (tensor.dtype == DType::float4_e2m1fn_x2) {
    if (tensor.shape.empty() || tensor.shape.back() % 2 != 0)
      fail(ErrorCode::corrupt, what, " is F4, and its rows do not end at a whole byte");
    tensor.shape.back() /= 2;
  }
  const Shape offsets = counts_of(member(entry, "data_offsets", what), "the data_offsets of " + what);
  if (offsets.size() != 2 || offsets[0] > offsets[1])
    fail(ErrorCode::corrupt, "the data_offsets of ", what, " are not a start and an end");
  extent.begin = offsets[0];
  extent.end = offsets[1];
  const std::uint64_t size = checked_size_bytes(tensor.dtype, tensor.shape);
  if (size != extent.end - extent.begin) {
    fail(ErrorCode::corrupt, what, " is ", dtype, format_shape(tensor.shape), ", which takes ", size,
         " bytes, but its data_offsets span ", extent.end - extent.begin);
  }
  return tensor;
}

void check_extents(std::vector<Extent> extents, const Header& header, std::uint64_t data_bytes) {
  std::sort(extents.begin(), extents.end());
  std::uint64_t end = 0;
  for (const Extent& extent : extents) {
    const std::string name = path_label(header.tensors[extent.tensor].name);
    if (extent.begin != end) {
      fail(ErrorCode::corrupt, "tensor ", name,
           extent.begin < end ? " overlaps the one before it" : " leaves a gap before it");
    }
    end = extent.end;
    if (end > data_bytes) {
      fail(ErrorCode::corrupt, "it is truncated: ", extents.back().end - data_bytes,
           " bytes are missing, from tensor ", name, " on");
    }
  }
  if (end != data_bytes)
    fail(ErrorCode::corrupt, "it has ", data_bytes - end, " bytes after its last tensor");
}

}  // namespace

std::uint64_t header_size(std::string_view lead, std::uint64_t file_bytes) {
  if (lead.size() < kLengthBytes)
    fail(ErrorCode::corrupt, "it is truncated: it has only ", lead.size(), " bytes");
  std::uint64_t length = 0;
  std::memcpy(&length, lead.data(), kLengthBytes);
  if (length > kMostHeaderBytes || length > file_bytes - kLengthBytes) refuse_other_formats(lead);
  if (length > kMostHeaderBytes)
    fail(ErrorCode::corrupt, "it is not a safetensors file: it does not start with the length of a header");
  if (length > file_bytes - kLengthBytes) {
    fail(ErrorCode::corrupt, "it is truncated: it has ", file_bytes, " bytes, and its header alone takes ",
         kLengthBytes + length);
  }
  return kLengthBytes + length;
}

Header parse_header(std::string_view start, std::uint64_t file_bytes) {
  const std::uint64_t data_at = header_size(start, file_bytes);
  Value json;
  try {
    json = from_json(start.substr(kLengthBytes, data_at - kLengthBytes));
  } catch (const Error& error) {
    fail(ErrorCode::corrupt, "its header cannot be read: ", error.what());
  }
  Header header;
  std::vector<Extent> extents;
  for (const auto& [key, entry] : entries_of(json, "its header")) {
    if (key.as_string() != kMetadata) {
      Extent& extent = extents.emplace_back(Extent{0, 0, header.tensors.size()});
      header.tensors.push_back(parse_tensor(key.as_string(), entry, extent));
      header.tensors.back().at = data_at + extent.begin;
    } else if (!entry.is(Value::Kind::none)) {
      for (const auto& [name, text] : entries_of(entry, kMetadata))
        header.metadata[name.as_string()] = text_of(text, cat("each value in ", kMetadata));
    }
  }
  check_extents(std::move(extents), header, file_bytes - data_at);
  return header;
}

std::string encode_header(Header& header) {
  auto& tensors = header.tensors;
  // With the widest elements first every tensor is aligned, as readers that map the file need.
  std::vector<std::size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&tensors](std::size_t a, std::size_t b) {
    return dtype_size(tensors[a].dtype) > dtype_size(tensors[b].dtype);
  });
  std::uint64_t end = 0;
  for (const std::size_t index : order) {
    tensors[index].at = end;
    end += checked_size_bytes(tensors[index].dtype, tensors[index].shape);
  }

  std::vector<std::string> notes;
  for (const auto& [name, text] : header.metadata) notes.push_back(cat(to_json(name), ':', to_json(text)));
  std::string json = cat("{\"", kMetadata, "\":{", join(notes, ","), '}');
  for (const StoredTensor& tensor : tensors) {
    const std::string name = to_json(tensor.name);
    if (tensor.name == kMetadata || from_json(name).as_string() != tensor.name) {
      fail(ErrorCode::invalid_argument, "a safetensors file cannot have a tensor called ", name,
           ". Leave it out with --keys");
    }
    Shape shape = tensor.shape;
    if (tensor.dtype == DType::float4_e2m1fn_x2) {
      if (shape.empty()) shape.push_back(1);
      shape.back() *= 2;
    }
    json += cat(',', name, R"(:{"dtype":")", kNames.at(static_cast<std::size_t>(tensor.dtype)),
                R"(","shape":)", to_json(List(shape.begin(), shape.end())), R"(,"data_offsets":[)", tensor.at,
                ',', tensor.at + checked_size_bytes(tensor.dtype, tensor.shape), "]}");
  }
  json += '}';
  json.resize(round_up(json.size(), kLengthBytes), ' ');
  const std::uint64_t length = json.size();
  if (length > kMostHeaderBytes) {
    fail(ErrorCode::invalid_argument, tensors.size(), " tensors are too many for one safetensors file. ",
         "Choose fewer with --keys, or export a folder with a smaller --max-shard-size");
  }
  for (StoredTensor& tensor : tensors) tensor.at += kLengthBytes + length;
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + json;
}

}  // namespace ckptd::exchange
