// Reads the description that the Python package makes of PyTorch's files:
//
//   {"format": NAME, "origin": HEX, "files": [HEX], "tensors": [TENSOR], "tree": NODE}
//   TENSOR = [name, dtype, shape, [[file, at, offset, shape, strides]]]
//   NODE   = null, a boolean, an integer, a string, or [kind, tag, content...]

#include <charconv>
#include <cstring>

#include "common/state/dtype.hpp"
#include "common/state/json.hpp"
#include "common/state/tree.hpp"
#include "exchange/json_text.hpp"
#include "exchange/source.hpp"

namespace ckptd::exchange {
namespace {

std::string from_hex(const Value& value) {
  const std::string& text = value.as_string();
  std::string bytes;
  for (std::size_t at = 0; at + 1 < text.size(); at += 2) {
    std::uint8_t byte = 0;
    std::from_chars(&text[at], &text[at] + 2, byte, 16);
    bytes.push_back(static_cast<char>(byte));
  }
  return bytes;
}

const List& fields(const Value& value, std::size_t least) {
  if (value.as_list().size() < least) fail(ErrorCode::invalid_argument, "its description is incomplete");
  return value.as_list();
}

DType dtype_named(const std::string& name) {
  for (std::size_t i = 0; i < kDTypeCount; ++i) {
    if (dtype_name(static_cast<DType>(i)) == name) return static_cast<DType>(i);
  }
  fail(ErrorCode::invalid_argument, "ckptd does not know the dtype ", in_quotes(name), ". Convert it");
}

Tensor read_tensor(Source& source, const List& tensor) {
  const std::string& name = tensor[0].as_string();
  const std::string what = "the layout of tensor " + path_label(name);
  std::vector<Slice> slices;
  for (const Value& item : tensor[3].as_list()) {
    const List& slice = fields(item, 5);
    Slice& made = slices.emplace_back();
    made.file = count_of(slice[0], what);
    made.at = count_of(slice[1], what);
    made.box.offset = counts_of(slice[2], what);
    made.box.shape = counts_of(slice[3], what);
    made.strides = counts_of(slice[4], what);
  }
  return source.add(name, dtype_named(tensor[1].as_string()), counts_of(tensor[2], what), std::move(slices));
}

Value read_node(const Value& node, const std::vector<Tensor>& tensors);

Value read_content(const std::string& kind, std::span<const Value> content,
                   const std::vector<Tensor>& tensors) {
  if (kind == "list") {
    List items;
    for (const Value& item : content) items.push_back(read_node(item, tensors));
    return items;
  }
  if (kind == "dict") {
    Dict entries;
    for (std::size_t i = 0; i + 1 < content.size(); i += 2)
      entries.emplace_back(read_node(content[i], tensors), read_node(content[i + 1], tensors));
    return entries;
  }
  if (kind == "tensor" && content.size() == 2) {
    Tensor tensor = tensors.at(content[0].as_int());
    tensor.requires_grad = content[1].as_bool();
    return tensor;
  }
  const std::string bytes = content.size() == 1 ? from_hex(content[0]) : "";
  if (kind == "string") return bytes;
  if (kind == "bytes") return to_bytes(bytes);
  double real = 0;
  if (kind != "real" || bytes.size() != sizeof real)
    fail(ErrorCode::invalid_argument, "its description has a node of kind ", in_quotes(kind));
  std::memcpy(&real, bytes.data(), sizeof real);
  return real;
}

Value read_node(const Value& node, const std::vector<Tensor>& tensors) {
  if (!node.is(Value::Kind::list)) return node;
  const List& parts = fields(node, 2);
  return tagged(parts[1].as_string(),
                read_content(parts[0].as_string(), std::span(parts).subspan(2), tensors));
}

}  // namespace

Source described_source(std::string_view json) {
  Source source;
  Value description;
  try {
    description = from_json(json);
    source.format = description.at("format").as_string();
    source.origin = from_hex(description.at("origin"));
  } catch (const Error&) {
    fail(ErrorCode::invalid_argument, "weights cannot be imported from a pipe. Save them to a file");
  }
  for (const Value& path : description.at("files").as_list()) source.files.emplace_back(from_hex(path));
  source.tree = parse_file(source.origin, [&] {
    std::vector<Tensor> tensors;
    for (const Value& tensor : description.at("tensors").as_list())
      tensors.push_back(read_tensor(source, fields(tensor, 4)));
    return read_node(description.at("tree"), tensors);
  });
  return source;
}

}  // namespace ckptd::exchange
