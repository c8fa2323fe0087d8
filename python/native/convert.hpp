#pragma once

// Between Python objects and Values. Only the commonest types are known here, for speed; ckptd/_handlers
// translates every other into these.

#include <nanobind/nanobind.h>

#include <array>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "ckptd/value.hpp"
#include "python/native/dlpack.hpp"
#include "python/native/gil.hpp"

namespace ckptd::python {

namespace nb = nanobind;

// Each function that Python can call is bound with one of these.
using Guarded = nb::call_guard<NativeCall>;
using Released = nb::call_guard<WithoutGil>;

// Lone surrogates survive both ways.
std::string to_utf8(nb::handle text);
nb::str from_utf8(std::string_view text);

// It may be released on any thread.
std::shared_ptr<nb::object> share(nb::object object);

// The tensors that it makes point into Python objects, which it keeps alive. Each one's `owner` is that
// object. Use it, and destroy it, with the GIL held.
class Importer {
 public:
  // `translate(object, is_key)` turns an unknown object into something nearer to what is known.
  explicit Importer(nb::object translate);

  Value tree(nb::handle root);
  // A PyTorch tensor or NumPy array that needs no translation.
  Tensor tensor(nb::handle array);

 private:
  // What the values so far add up to.
  struct Cost {
    std::uint64_t values = 0;
    std::uint64_t text_bytes = 0;  // of keys, strings and short bytes
    std::uint64_t blob_bytes = 0;  // of long bytes

    void add(const Cost& more);
    [[nodiscard]] Cost since(const Cost& before) const;
    [[nodiscard]] bool exceeds(std::uint64_t most_values, std::uint64_t most_bytes) const;
  };

  void charge(const Cost& cost);
  Value node(nb::handle object, std::size_t depth, bool is_key);
  Value text(nb::handle object, bool is_key);
  Value counted(nb::handle object, std::size_t depth, bool is_key);
  Value expanded(nb::handle object, std::size_t depth, bool is_key);
  nb::object translation_of(nb::handle object, bool is_key);
  Value translated(nb::handle object, std::size_t depth, bool is_key);
  Value items(nb::handle sequence, std::size_t depth, bool is_key);
  Value entries(nb::handle dict, std::size_t depth, bool is_key);
  bool read_torch(nb::handle object, Tensor& tensor);
  bool read_through_dlpack(nb::handle object, Tensor& tensor) const;
  bool read_through_attributes(nb::handle object, Tensor& tensor);
  void* current_stream(int device);
  bool read_numpy(nb::handle object, Tensor& tensor);
  bool read_dtype(nb::handle object, Tensor& tensor);
  void keep(nb::handle object, Tensor& tensor);
  void find_frameworks();
  [[noreturn]] void refuse(std::string_view why) const;

  struct Step {
    const Value* key;
    std::size_t position;
  };

  nb::object translate_, support_, node_type_, staged_type_, dtype_number_, refusal_;
  nb::object torch_tensor_, torch_parameter_, torch_strided_, numpy_array_;
  const dlpack::ExchangeApi* dlpack_ = nullptr;
  std::unordered_map<PyObject*, int> dtypes_;
  std::unordered_map<int, std::uintptr_t> streams_;  // by device
  std::vector<nb::object> kept_;
  std::vector<Step> steps_;

  // A state may hold one object in many places, and so be far larger than the memory that it takes. Once
  // much has been repeated, the walk only counts further repeats. If the total is within the limits, a second
  // walk copies everything.
  enum class Repeats : std::uint8_t { watched, left_out, approved };
  Repeats repeats_ = Repeats::watched;
  Cost total_, repeated_;
  std::unordered_map<PyObject*, std::pair<nb::object, Cost>> seen_;
  // Objects and their translations, as values and as keys, so that the second walk runs no handler again.
  std::array<std::unordered_map<PyObject*, std::pair<nb::object, nb::object>>, 2> translations_;
};

// Tagged nodes become Node objects, and tensors Loaded objects.
nb::object export_tree(const Value& root);

}  // namespace ckptd::python
