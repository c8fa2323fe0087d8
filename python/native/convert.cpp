#include "python/native/convert.hpp"

#include "ckptd/shards.hpp"
#include "common/os/fail.hpp"
#include "common/os/limits.hpp"
#include "common/state/tree.hpp"
#include "common/state/tree_codec.hpp"
#include "libclient/restore/hints.hpp"

namespace ckptd::python {
namespace {

using Kind = Value::Kind;

constexpr std::string_view kPerRankTag = "ckptd.per_rank";
constexpr std::string_view kReplicatedTag = "ckptd.replicated";
constexpr Py_ssize_t kShortText = 256;
constexpr std::uint64_t kFewValues = 200'000;
constexpr std::uint64_t kFewBytes = 16 * kMiB;
constexpr std::uint64_t kMostBlobRepeats = 8;

nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

// Interned once, and never freed, since the interpreter may be gone by the time statics are destroyed.
struct Names {
  static PyObject* intern(const char* text) { return PyUnicode_InternFromString(text); }
  PyObject* dtype = intern("dtype");
  PyObject* layout = intern("layout");
  PyObject* shape = intern("shape");
  PyObject* stride = intern("stride");
  PyObject* data_ptr = intern("data_ptr");
  PyObject* is_cpu = intern("is_cpu");
  PyObject* is_cuda = intern("is_cuda");
  PyObject* is_nested = intern("is_nested");
  PyObject* is_conj = intern("is_conj");
  PyObject* is_neg = intern("is_neg");
  PyObject* is_contiguous = intern("is_contiguous");
  PyObject* get_device = intern("get_device");
  PyObject* requires_grad = intern("requires_grad");
};
const Names& names() {
  static const Names kNames;
  return kNames;
}

nb::object attribute(nb::handle object, PyObject* name) {
  return checked(PyObject_GetAttr(object.ptr(), name));
}
nb::object method(nb::handle object, PyObject* name) {
  return checked(PyObject_CallMethodNoArgs(object.ptr(), name));
}
bool is_true(const nb::object& value) { return value.ptr() == Py_True; }

Shape shape_of(const nb::object& tuple, std::int64_t scale) {
  Shape shape(static_cast<std::size_t>(PyTuple_Size(tuple.ptr())));
  for (std::size_t i = 0; i < shape.size(); ++i)
    shape[i] = scale * PyLong_AsLongLong(PyTuple_GetItem(tuple.ptr(), static_cast<Py_ssize_t>(i)));
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return shape;
}

nb::tuple tuple_of(const Shape& shape) {
  nb::list sizes;
  for (const std::int64_t size : shape) sizes.append(size);
  return nb::tuple(sizes);
}

// Only a framework that is already imported can have made a tensor.
nb::object loaded_module(const char* name) {
  PyObject* module = PyDict_GetItemString(PyImport_GetModuleDict(), name);
  return module == nullptr || module == Py_None ? nb::object() : nb::borrow(module);
}

nb::object export_node(const Value& value, nb::handle node_type, nb::handle loaded_type) {
  const auto child = [&](const Value& item) { return export_node(item, node_type, loaded_type); };
  nb::object out = nb::none();
  switch (value.kind()) {
    case Kind::none:
      break;
    case Kind::boolean:
      out = nb::bool_(value.as_bool());
      break;
    case Kind::integer:
      out = nb::int_(value.as_int());
      break;
    case Kind::real:
      out = nb::float_(value.as_real());
      break;
    case Kind::string:
      out = from_utf8(value.as_string());
      break;
    case Kind::bytes:
      out = nb::bytes(value.as_bytes().data(), value.as_bytes().size());
      break;
    case Kind::list: {
      nb::list items;
      for (const Value& item : value.as_list()) items.append(child(item));
      out = std::move(items);
      break;
    }
    case Kind::dict: {
      // Pairs, since a key may not be hashable until it is rebuilt.
      nb::list pairs;
      for (const auto& [key, item] : value.as_dict()) pairs.append(nb::make_tuple(child(key), child(item)));
      out = nb::tuple(pairs);
      break;
    }
    case Kind::tensor: {
      const Tensor& tensor = value.as_tensor();
      return loaded_type(from_utf8(value.tag()), nb::handle(static_cast<PyObject*>(tensor.owner.get())),
                         from_utf8(tensor.device), tensor.requires_grad, tuple_of(tensor.full_shape),
                         tuple_of(tensor.offset));
    }
  }
  return value.tag().empty() ? out : node_type(from_utf8(value.tag()), out);
}

}  // namespace

std::string to_utf8(nb::handle text) {
  Py_ssize_t size = 0;
  if (const char* data = PyUnicode_AsUTF8AndSize(text.ptr(), &size))
    return {data, static_cast<std::size_t>(size)};
  PyErr_Clear();
  const auto bytes =
      nb::borrow<nb::bytes>(checked(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogatepass")));
  return {bytes.c_str(), bytes.size()};
}

nb::str from_utf8(std::string_view text) {
  const auto size = static_cast<Py_ssize_t>(text.size());
  if (PyObject* decoded = PyUnicode_DecodeUTF8(text.data(), size, "surrogatepass"))
    return nb::steal<nb::str>(decoded);
  PyErr_Clear();  // C++ strings and paths need not be UTF-8
  return nb::borrow<nb::str>(checked(PyUnicode_DecodeUTF8(text.data(), size, "surrogateescape")));
}

std::shared_ptr<nb::object> share(nb::object object) {
  return {new nb::object(std::move(object)), [](nb::object* kept) {
            if (is_finalizing()) return;
            const WithGil gil;
            delete kept;
          }};
}

Importer::Importer(nb::object translate)
    : translate_(std::move(translate)),
      support_(nb::module_::import_("ckptd._core.nodes")),
      node_type_(support_.attr("Node")),
      staged_type_(support_.attr("Staged")),
      dtype_number_(support_.attr("dtype_number")),
      refusal_(support_.attr("UnstorableError")) {
  find_frameworks();
}

void Importer::find_frameworks() {
  if (const auto torch = torch_tensor_.is_valid() ? nb::object() : loaded_module("torch"); torch.is_valid()) {
    torch_tensor_ = torch.attr("Tensor");
    torch_parameter_ = torch.attr("nn").attr("Parameter");
    torch_strided_ = torch.attr("strided");
    const nb::object capsule = nb::getattr(torch_tensor_, "__dlpack_c_exchange_api__", nb::none());
    if (PyCapsule_IsValid(capsule.ptr(), dlpack::kCapsuleName) != 0) {
      const auto* api =
          static_cast<dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), dlpack::kCapsuleName));
      if (api->major_version == 1 && api->view != nullptr) dlpack_ = api;
    }
  }
  if (const auto numpy = numpy_array_.is_valid() ? nb::object() : loaded_module("numpy"); numpy.is_valid())
    numpy_array_ = numpy.attr("ndarray");
}

Value Importer::tree(nb::handle root) {
  Value value = node(root, 0, false);
  seen_.clear();
  if (repeats_ == Repeats::left_out) {
    const std::uint64_t distinct_bytes = total_.blob_bytes - repeated_.blob_bytes;
    if (repeated_.blob_bytes > std::max<std::uint64_t>(kGiB, kMostBlobRepeats * distinct_bytes)) {
      refuse(cat("it holds the same bytes in so many places that the copies would take ",
                 format_bytes(repeated_.blob_bytes), ". Use an array, which is stored once"));
    }
    repeats_ = Repeats::approved;
    total_ = {};
    value = {};
    value = node(root, 0, false);
  }
  translations_ = {};
  return value;
}

void Importer::Cost::add(const Cost& more) {
  values += more.values;
  text_bytes += more.text_bytes;
  blob_bytes += more.blob_bytes;
}

Importer::Cost Importer::Cost::since(const Cost& before) const {
  return {values - before.values, text_bytes - before.text_bytes, blob_bytes - before.blob_bytes};
}

bool Importer::Cost::exceeds(std::uint64_t most_values, std::uint64_t most_bytes) const {
  return values > most_values || text_bytes + blob_bytes > most_bytes;
}

void Importer::charge(const Cost& cost) {
  total_.add(cost);
  if (total_.values > limits::kValues)
    refuse(cat("the state has more than ", limits::kValues, " values. Use arrays"));
  if (total_.text_bytes > limits::kDescriptionBytes / 2) {
    refuse(cat("keys, strings and scalars take more than ", format_bytes(limits::kDescriptionBytes / 2),
               ". Use bytes or arrays for large values"));
  }
  if (total_.blob_bytes > limits::kStateBytes)
    refuse(cat("the state exceeds ", format_bytes(limits::kStateBytes)));
}

void Importer::refuse(std::string_view why) const {
  std::string path;
  for (const auto& [key, position] : steps_)
    path += cat(path.empty() ? "" : "/", key != nullptr ? value_text(*key) : cat(position));
  fail(ErrorCode::invalid_argument, "cannot store ", path_label(path), ": ", why);
}

Value Importer::node(nb::handle object, std::size_t depth, bool is_key) {
  if (depth > limits::kDepth)
    refuse(cat("it is nested more than ", limits::kDepth, " levels deep, or contains itself"));
  charge({.values = 1});
  PyObject* raw = object.ptr();
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(raw));
  if (PyUnicode_CheckExact(raw) && PyUnicode_GET_LENGTH(raw) <= kShortText) return text(object, is_key);
  if (type == torch_tensor_.ptr() || type == torch_parameter_.ptr()) {
    Tensor tensor;
    // An empty parameter may stand for one that lives elsewhere, which its handler can tell.
    if (read_torch(object, tensor) &&
        (type == torch_tensor_.ptr() || tensor.shape.size() != 1 || tensor.shape[0] != 0))
      return tagged(type == torch_tensor_.ptr() ? "torch" : "torch.Parameter", std::move(tensor));
  } else if (type == numpy_array_.ptr()) {
    Tensor tensor;
    if (read_numpy(object, tensor)) return tagged("numpy", std::move(tensor));
  } else if (PyLong_CheckExact(raw)) {
    int overflow = 0;
    const long long number = PyLong_AsLongLongAndOverflow(raw, &overflow);
    if (overflow == 0) return number;
  }
  if (PyFloat_CheckExact(raw)) return PyFloat_AS_DOUBLE(raw);
  if (PyBool_Check(raw)) return raw == Py_True;
  if (object.is_none()) return {};
  return counted(object, depth, is_key);
}

// A string or bytes, which is measured before it is copied.
Value Importer::text(nb::handle object, bool is_key) {
  PyObject* raw = object.ptr();
  const bool is_string = PyUnicode_CheckExact(raw);
  const auto size = static_cast<std::size_t>(is_string ? PyUnicode_GET_LENGTH(raw) : PyBytes_GET_SIZE(raw));
  if (is_key && size > limits::kKeyBytes)
    refuse(cat("it has a key longer than ", limits::kKeyBytes, " bytes"));
  charge(is_string || size <= kInlineBytes ? Cost{.text_bytes = size} : Cost{.blob_bytes = size});
  if (!is_string) return to_bytes({PyBytes_AS_STRING(raw), size});
  std::string encoded = to_utf8(object);
  if (encoded.size() > size) charge({.text_bytes = encoded.size() - size});
  return encoded;
}

Value Importer::counted(nb::handle object, std::size_t depth, bool is_key) {
  // An ordinary state never gets this large, and pays for no bookkeeping.
  if (repeats_ == Repeats::approved || !total_.exceeds(kFewValues, kFewBytes))
    return expanded(object, depth, is_key);
  if (const auto known = seen_.find(object.ptr()); known != seen_.end() && !is_key) {
    const Cost cost = known->second.second;
    if (repeated_.exceeds(kFewValues, kFewBytes)) {
      repeats_ = Repeats::left_out;
      repeated_.add(cost);
      charge(cost);
      return {};
    }
    Cost repeated = repeated_;
    Value value = expanded(object, depth, is_key);
    repeated.add(cost);
    repeated_ = repeated;  // the repeats within it are part of its cost
    return value;
  }
  const Cost before = total_;
  Value value = expanded(object, depth, is_key);
  if (const Cost cost = total_.since(before); cost.exceeds(1, kShortText))
    seen_.try_emplace(object.ptr(), nb::borrow(object), cost);
  return value;
}

Value Importer::expanded(nb::handle object, std::size_t depth, bool is_key) {
  PyObject* raw = object.ptr();
  if (PyUnicode_CheckExact(raw) || PyBytes_CheckExact(raw)) return text(object, is_key);
  if (PyDict_CheckExact(raw)) return entries(object, depth, is_key);
  if (PyList_CheckExact(raw)) return items(object, depth, is_key);
  if (PyTuple_CheckExact(raw)) return tagged("tuple", items(object, depth, is_key));
  return translated(object, depth, is_key);
}

nb::object Importer::translation_of(nb::handle object, bool is_key) {
  if (object.type().is(node_type_) || object.type().is(staged_type_)) return nb::borrow(object);
  auto& known = translations_.at(is_key ? 1 : 0);
  if (repeats_ == Repeats::approved) {
    if (const auto found = known.find(object.ptr()); found != known.end()) return found->second.second;
  }
  nb::object simpler;
  try {
    simpler = translate_(object, is_key);
  } catch (const nb::python_error& error) {
    if (error.matches(refusal_)) refuse(to_utf8(nb::str(error.value())));
    throw;
  }
  find_frameworks();
  known.try_emplace(object.ptr(), nb::borrow(object), simpler);
  return simpler;
}

Value Importer::translated(nb::handle object, std::size_t depth, bool is_key) {
  const nb::object simpler = translation_of(object, is_key);
  if (simpler.type().is(node_type_)) {
    const std::string tag = to_utf8(simpler.attr("tag"));
    // A marked value may be marked again, so it counts as a level.
    if (tag == kPerRankTag) return per_rank(node(simpler.attr("payload"), depth + 1, is_key));
    if (tag == kReplicatedTag) return replicated(node(simpler.attr("payload"), depth + 1, is_key));
    if (tag == tags::kCallback) {
      return callback_node([function = share(simpler.attr("payload"))](const Value& argument) {
        const WithGil gil;
        return Importer(nb::none()).tree((*function)(export_tree(argument)));
      });
    }
    charge({.text_bytes = tag.size()});
    return tagged(tag, node(simpler.attr("payload"), depth, is_key));
  }
  if (!simpler.type().is(staged_type_)) return node(simpler, depth + 1, is_key);
  Tensor staged = tensor(simpler.attr("array"));
  staged.device = to_utf8(simpler.attr("device"));
  staged.requires_grad = nb::cast<bool>(simpler.attr("requires_grad"));
  if (Shape full_shape = shape_of(simpler.attr("full_shape"), 1); !full_shape.empty()) {
    try {
      staged = shard(std::move(staged), std::move(full_shape), shape_of(simpler.attr("offset"), 1));
    } catch (const Error& error) {
      refuse(error.what());
    }
  }
  return tagged(to_utf8(simpler.attr("tag")), std::move(staged));
}

// It goes over a copy, since translating an item runs code that may change the container.
Value Importer::items(nb::handle sequence, std::size_t depth, bool is_key) {
  if (nb::len(sequence) > limits::kValues)
    refuse(cat("it has more than ", limits::kValues, " values. Use an array"));
  const auto copy = nb::borrow<nb::tuple>(checked(PySequence_Tuple(sequence.ptr())));
  List list;
  list.reserve(copy.size());
  for (const nb::handle item : copy) {
    steps_.push_back({nullptr, list.size()});
    list.push_back(node(item, depth + 1, is_key));
    steps_.pop_back();
  }
  return list;
}

Value Importer::entries(nb::handle dict, std::size_t depth, bool is_key) {
  const Py_ssize_t size = PyDict_Size(dict.ptr());
  if (2 * static_cast<std::size_t>(size) > limits::kValues)
    refuse(cat("it has more than ", limits::kValues, " keys and values. Use arrays"));
  Dict out;
  out.reserve(static_cast<std::size_t>(size));
  PyObject* raw_name = nullptr;
  PyObject* raw_item = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(dict.ptr(), &position, &raw_name, &raw_item) != 0;) {
    const nb::object name = nb::borrow(raw_name);
    const nb::object item = nb::borrow(raw_item);
    Value key = node(name, depth + 1, true);
    steps_.push_back({&key, 0});
    Value value = node(item, depth + 1, is_key);
    steps_.pop_back();
    out.emplace_back(std::move(key), std::move(value));
    if (PyDict_Size(dict.ptr()) != size) refuse("it changed while it was being read");
  }
  return out;
}

Tensor Importer::tensor(nb::handle array) {
  find_frameworks();
  Tensor tensor;
  const bool known = array.type().is(numpy_array_) ? read_numpy(array, tensor) : read_torch(array, tensor);
  if (!known)
    refuse(cat("its dtype ", to_utf8(nb::str(array.attr("dtype"))),
               " or its layout is not supported. Convert it"));
  return tensor;
}

void Importer::keep(nb::handle object, Tensor& tensor) {
  kept_.push_back(nb::borrow(object));
  tensor.owner = std::shared_ptr<void>(std::shared_ptr<void>(), object.ptr());
}

bool Importer::read_dtype(nb::handle object, Tensor& tensor) {
  nb::object dtype = attribute(object, names().dtype);
  auto known = dtypes_.find(dtype.ptr());
  if (known == dtypes_.end()) {
    known = dtypes_.emplace(dtype.ptr(), nb::cast<int>(dtype_number_(dtype))).first;
    kept_.push_back(std::move(dtype));
  }
  tensor.dtype = static_cast<DType>(known->second);
  return known->second >= 0;
}

bool Importer::read_torch(nb::handle object, Tensor& tensor) {
  const Names& name = names();
  if (!read_dtype(object, tensor)) return false;
  const bool complex = tensor.dtype >= DType::complex32 && tensor.dtype <= DType::complex128;
  if (is_true(method(object, name.is_neg)) || (complex && is_true(method(object, name.is_conj))))
    return false;
  if (!read_through_dlpack(object, tensor) && !read_through_attributes(object, tensor)) return false;
  tensor.requires_grad = is_true(attribute(object, name.requires_grad));
  keep(object, tensor);
  return true;
}

bool Importer::read_through_dlpack(nb::handle object, Tensor& tensor) const {
  dlpack::Tensor view{};
  if (dlpack_ == nullptr) return false;
  if (dlpack_->view(object.ptr(), &view) != 0) {
    PyErr_Clear();
    return false;
  }
  if (view.device_type != dlpack::kCpu || view.data == nullptr) return false;
  tensor.data = view.data + view.byte_offset;
  tensor.shape.assign(view.shape, view.shape + view.dimensions);
  std::int64_t row_major = 1;
  for (std::int32_t dim = view.dimensions; view.strides != nullptr && dim-- > 0;
       row_major *= view.shape[dim]) {
    if (view.shape[dim] == 1 || view.strides[dim] == row_major) continue;
    tensor.strides.assign(view.strides, view.strides + view.dimensions);
    for (std::int64_t& stride : tensor.strides) stride *= static_cast<std::int64_t>(dtype_size(tensor.dtype));
    break;
  }
  return true;
}

// PyTorch's own copies follow this stream too, and no other.
void* Importer::current_stream(int device) {
  constexpr std::uintptr_t kLegacyStream = 1;  // the driver's name for the default stream, which is 0 here
  std::uintptr_t& stream = streams_[device];
  if (stream == 0) {
    const nb::object current = loaded_module("torch").attr("cuda").attr("current_stream")(device);
    stream = std::max(kLegacyStream, nb::cast<std::uintptr_t>(current.attr("cuda_stream")));
  }
  return reinterpret_cast<void*>(stream);  // NOLINT(performance-no-int-to-ptr)
}

bool Importer::read_through_attributes(nb::handle object, Tensor& tensor) {
  const Names& name = names();
  if (!attribute(object, name.layout).is(torch_strided_) || is_true(attribute(object, name.is_nested)))
    return false;
  if (!is_true(attribute(object, name.is_cpu))) {
    // ROCm builds also call their devices "cuda", but have another driver.
    if (!is_true(attribute(object, name.is_cuda)) ||
        loaded_module("torch").attr("version").attr("cuda").is_none())
      return false;
    tensor.memory = Memory::cuda;
    const int device = nb::cast<int>(method(object, name.get_device));
    tensor.device = cat("cuda:", device);
    tensor.stream = current_stream(device);
  }
  tensor.shape = shape_of(attribute(object, name.shape), 1);
  if (!is_true(method(object, name.is_contiguous))) {
    tensor.strides =
        shape_of(method(object, name.stride), static_cast<std::int64_t>(dtype_size(tensor.dtype)));
  }
  tensor.data = PyLong_AsVoidPtr(method(object, name.data_ptr).ptr());
  return true;
}

bool Importer::read_numpy(nb::handle object, Tensor& tensor) {
  if (!read_dtype(object, tensor)) return false;
  // Asking for no format lets through the dtypes that the buffer protocol cannot name, such as bfloat16.
  Py_buffer view;
  if (PyObject_GetBuffer(object.ptr(), &view, PyBUF_STRIDES) != 0) throw nb::python_error();
  const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&view, PyBuffer_Release);
  if (view.ndim > 0) {
    tensor.shape.assign(view.shape, view.shape + view.ndim);
    tensor.strides.assign(view.strides, view.strides + view.ndim);
  }
  tensor.data = view.buf;
  tensor.writable = view.readonly == 0;
  keep(object, tensor);
  return true;
}

nb::object export_tree(const Value& root) {
  const auto support = nb::module_::import_("ckptd._core.nodes");
  return export_node(root, nb::object(support.attr("Node")), nb::object(support.attr("Loaded")));
}

}  // namespace ckptd::python
