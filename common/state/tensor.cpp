#include "ckptd/tensor.hpp"

#include <algorithm>
#include <cstdlib>

#include "common/os/fail.hpp"
#include "common/state/strides.hpp"

namespace ckptd {

Tensor Tensor::view(void* data, DType dtype, Shape shape) {
  Tensor tensor;
  tensor.dtype = dtype;
  tensor.shape = std::move(shape);
  tensor.data = data;
  return tensor;
}

Tensor Tensor::zeros(DType dtype, Shape shape) {
  Tensor tensor = view(nullptr, dtype, std::move(shape));
  tensor.data = std::calloc(std::max<std::size_t>(tensor.size_bytes(), 1), 1);
  if (tensor.data == nullptr) {
    fail(ErrorCode::out_of_memory, "cannot allocate a tensor of ", format_bytes(tensor.size_bytes()));
  }
  tensor.owner.reset(tensor.data, std::free);
  return tensor;
}

std::size_t Tensor::size_bytes() const { return checked_size_bytes(dtype, shape); }

std::size_t Tensor::checked_count(std::size_t element_bytes) const {
  if (element_bytes != dtype_size(dtype)) {
    fail(ErrorCode::invalid_argument, "cannot view ", dtype_name(dtype), " as ", element_bytes,
         "-byte elements");
  }
  if (memory != Memory::host || !Strided(*this, {}).contiguous()) {
    fail(ErrorCode::invalid_argument, "the tensor is not row-major host memory: use its data and strides");
  }
  return size_bytes() / element_bytes;
}

}  // namespace ckptd
