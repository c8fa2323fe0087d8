#include "common/state/tree_codec.hpp"

#include <memory_resource>
#include <unordered_map>

#include "common/os/limits.hpp"
#include "common/state/boxes.hpp"
#include "common/state/tree.hpp"

namespace ckptd {
namespace {

using Kind = Value::Kind;

// A node starts with one byte: a Value::Kind or kBlob, plus kPerRank, plus kTagged when a tag follows.
constexpr std::uint8_t kBlob = 9;
constexpr std::uint8_t kPerRank = 0x20;
constexpr std::uint8_t kTagged = 0x40;

class Flattener {
 public:
  FlatTree run(const Value& root) {
    node(root, 0, false);
    flat_.tree = out_.take();
    return std::move(flat_);
  }
  std::string key(const Value& value) {
    node(value, 0, true);
    return out_.take();
  }

 private:
  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... why) const {
    std::string path;
    for (const Step& step : steps_) path += cat(path.empty() ? "" : "/", step.text());
    fail(ErrorCode::invalid_argument, "cannot save ", path_label(path), ": ", why...);
  }

  void node(const Value& value, std::size_t depth, bool in_key) {
    if (depth > limits::kDepth) refuse("it is nested more than ", limits::kDepth, " levels deep");
    if (++values_ > limits::kValues)
      refuse("the state has more than ", limits::kValues, " values. Use arrays");
    const bool blob = value.is(Kind::bytes) && !in_key && value.as_bytes().size() > kInlineBytes;
    const auto code = blob ? kBlob : static_cast<std::uint8_t>(value.kind());
    out_(static_cast<std::uint8_t>(code | (value.is_per_rank() ? kPerRank : 0) |
                                   (value.tag().empty() ? 0 : kTagged)));
    if (!value.tag().empty()) out_(value.tag());
    const Mark outer = mark_;
    if (value.is_replicated()) mark_ = Mark::replicated;
    if (value.is_per_rank()) mark_ = Mark::per_rank;
    switch (value.kind()) {
      case Kind::none:
        break;
      case Kind::boolean:
        out_(value.as_bool());
        break;
      case Kind::integer:
        out_(value.as_int());
        break;
      case Kind::real:
        out_(value.as_real());
        break;
      case Kind::string:
        check_room(value.as_string().size());
        out_(value.as_string());
        break;
      case Kind::bytes:
        blob ? out_(add_blob(value.as_bytes())) : out_(as_text(value.as_bytes()));
        break;
      case Kind::list:
        list(value.as_list(), depth, in_key);
        break;
      case Kind::dict:
        dict(value.as_dict(), depth, in_key);
        break;
      case Kind::tensor:
        if (in_key) refuse("a tensor cannot be a key. Use its name or position");
        out_(add_array(value.as_tensor()), value.as_tensor().device, value.as_tensor().requires_grad);
        break;
    }
    mark_ = outer;
    check_room(0);
  }

  void check_room(std::size_t more_bytes) const {
    constexpr std::size_t kMostBytes = limits::kDescriptionBytes / 2;
    if (out_.size() + more_bytes > kMostBytes) {
      refuse("keys, strings and scalars take more than ", format_bytes(kMostBytes),
             ". Use bytes or arrays for large values");
    }
    if (name_bytes_ > kMostBytes)
      refuse("the tensors' paths take more than ", format_bytes(kMostBytes), ". Use shorter keys");
  }

  void list(const List& items, std::size_t depth, bool in_key) {
    out_(items.size());
    for (std::size_t i = 0; i < items.size(); ++i) {
      steps_.push_back({nullptr, i});
      node(items[i], depth + 1, in_key);
      steps_.pop_back();
    }
  }

  void dict(const Dict& entries, std::size_t depth, bool in_key) {
    out_(entries.size());
    if (entries.size() > flat_.arrays.capacity() && entries[0].second.is(Kind::tensor)) {
      const std::size_t expected = flat_.arrays.size() + entries.size();
      flat_.arrays.reserve(expected);
      index_.reserve(expected);
    }
    for (const auto& [key, item] : entries) {
      const std::size_t start = out_.size();
      if (key.is(Kind::string)) check_key(key.as_string().size());
      if (key.is(Kind::bytes)) check_key(key.as_bytes().size());
      node(key, depth + 1, true);
      if (!key.is(Kind::string)) check_key(out_.size() - start);
      steps_.push_back({&key, 0});
      node(item, depth + 1, in_key);
      steps_.pop_back();
    }
  }

  void check_key(std::size_t size_bytes) const {
    if (size_bytes > limits::kKeyBytes) refuse("it has a key longer than ", limits::kKeyBytes, " bytes");
  }

  std::size_t add_blob(const Bytes& bytes) {
    const auto size = static_cast<std::int64_t>(bytes.size());
    flat_.blobs.push_back(
        std::make_unique<Tensor>(Tensor::view(const_cast<std::byte*>(bytes.data()), DType::uint8, {size})));
    return add_array(*flat_.blobs.back());
  }

  std::size_t add_array(const Tensor& tensor) {
    Array array{{}, tensor.dtype, tensor.shape, {}, 0, tensor.full_shape, tensor.offset};
    std::uint64_t size = 0;
    try {
      size = tensor.size_bytes();
      array.order = memory_order(tensor);
      if (!tensor.full_shape.empty()) check_box(tensor.dtype, tensor.full_shape, tensor.offset, tensor.shape);
    } catch (const Error& error) {
      refuse(error.what());
    }
    if (size > 0) {
      if (tensor.data == nullptr) refuse("the tensor has no data");
      const auto [known, added] = index_.try_emplace(&tensor, flat_.arrays.size());
      if (!added) return known->second;
    }
    if (flat_.arrays.size() == limits::kTensors)
      refuse("the state has more than ", limits::kTensors, " tensors");
    if ((bytes_ += size) > limits::kStateBytes)
      refuse("the state exceeds ", format_bytes(limits::kStateBytes));
    for (const Step& step : steps_) {
      if (!array.name.empty()) array.name += '/';
      if (step.key != nullptr && step.key->is(Kind::string)) {
        array.name += step.key->as_string();
      } else {
        array.name += step.text();
      }
    }
    name_bytes_ += array.name.size();
    flat_.arrays.push_back(std::move(array));
    flat_.sources.push_back(&tensor);
    flat_.marks.push_back(mark_);
    return flat_.arrays.size() - 1;
  }

  // Paths are spelled out only for arrays and errors, so that a long list of scalars stays cheap.
  struct Step {
    const Value* key;
    std::size_t position;
    [[nodiscard]] std::string text() const {
      return key != nullptr ? value_text(*key) : std::to_string(position);
    }
  };

  Encoder out_;
  FlatTree flat_;
  Mark mark_ = Mark::none;
  std::vector<Step> steps_;
  std::pmr::monotonic_buffer_resource arena_;
  std::pmr::unordered_map<const Tensor*, std::size_t, SameView, SameView> index_{&arena_};
  std::size_t values_ = 0;
  std::size_t name_bytes_ = 0;
  std::uint64_t bytes_ = 0;
};

class TreeDecoder {
 public:
  explicit TreeDecoder(const Description& description) : in_(description.tree), arrays_(description.arrays) {}

  Value run() {
    Value root = node(0, false);
    in_.expect_end();
    return root;
  }

 private:
  Value node(std::size_t depth, bool in_key) {
    if (depth > limits::kDepth || ++values_ > limits::kValues)
      fail(ErrorCode::corrupt, "its tree is too large");
    const auto code = in_.read<std::uint8_t>();
    std::string tag = (code & kTagged) != 0 ? in_.read<std::string>() : "";
    Value value = content(static_cast<std::uint8_t>(code & ~(kTagged | kPerRank)), depth, in_key);
    value.set_per_rank((code & kPerRank) != 0);
    value.set_tag(std::move(tag));
    return value;
  }

  Value content(std::uint8_t code, std::size_t depth, bool in_key) {
    if (code == kBlob && !in_key) return placeholder(true);
    switch (static_cast<Kind>(code)) {
      case Kind::none:
        return {};
      case Kind::boolean:
        return in_.read<bool>();
      case Kind::integer:
        return in_.read<std::int64_t>();
      case Kind::real:
        return in_.read<double>();
      case Kind::string:
        return in_.read<std::string>();
      case Kind::bytes:
        return to_bytes(in_.read<std::string_view>());
      case Kind::list: {
        List items;
        for (std::size_t left = in_.count(); left > 0; --left) items.push_back(node(depth + 1, in_key));
        return items;
      }
      case Kind::dict: {
        Dict entries;
        for (std::size_t left = in_.count(); left > 0; --left) {
          Value key = node(depth + 1, true);
          entries.emplace_back(std::move(key), node(depth + 1, in_key));
        }
        return entries;
      }
      case Kind::tensor:
        if (in_key) break;
        return placeholder(false);
    }
    fail(ErrorCode::corrupt, "its tree holds a node of kind ", code, " where none can be");
  }

  Tensor placeholder(bool is_bytes) {
    const auto index = in_.read<std::size_t>();
    if (index >= arrays_.size()) fail(ErrorCode::corrupt, "its tree names a tensor that it does not list");
    const Array& array = arrays_[index];
    Tensor tensor = Tensor::view(nullptr, array.dtype, array.shape);
    if (!array.order.empty()) tensor.strides = dense_strides(array.dtype, array.shape, array.order);
    tensor.full_shape = array.full_shape;
    tensor.offset = array.offset;
    if (!is_bytes) in_(tensor.device, tensor.requires_grad);
    tensor.owner = std::make_shared<Placeholder>(Placeholder{index, is_bytes});
    return tensor;
  }

  Decoder in_;
  const std::vector<Array>& arrays_;
  std::size_t values_ = 0;
};

}  // namespace

FlatTree flatten(const Value& root) { return Flattener().run(root); }

Value decode_tree(const Description& description) { return TreeDecoder(description).run(); }

const Placeholder& placeholder_of(const Tensor& decoded) {
  return *static_cast<const Placeholder*>(decoded.owner.get());
}

std::string key_identity(const Value& key) { return Flattener().key(key); }

bool SameView::operator()(const Tensor* a, const Tensor* b) const {
  if (a->data != b->data || a->memory != b->memory || a->dtype != b->dtype || a->shape != b->shape ||
      a->full_shape != b->full_shape || a->offset != b->offset)
    return false;
  return a->strides == b->strides || (Strided(*a, {}).contiguous() && Strided(*b, {}).contiguous());
}

}  // namespace ckptd
