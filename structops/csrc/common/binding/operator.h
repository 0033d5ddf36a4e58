// What every binding.cpp needs to hand torch's tensors to a kernel. Only bindings include this
// file, and it uses only torch's stable ABI.
//
// A binding is compiled once for each kind of device. The build defines STRUCTOPS_LIBRARY, the
// namespace of its operators, and STRUCTOPS_KEY, their dispatch key. Each operator has the name and
// the arguments of the one that it serves. Its backward, <name>_vjp, also takes `needs`, with a bit
// for each gradient wanted.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <tuple>
#include <vector>

#include "common/binding/device.h"
#include "common/strided_rows.h"

namespace structops {

using torch::headeronly::ScalarType;
using Shape = std::vector<int64_t>;
using Optional = std::optional<Tensor>;
using Gradient = Optional;  // empty if nobody asked for it

inline Dtype dtype_of(ScalarType type) {
  switch (type) {
    case ScalarType::Half:
      return Dtype::kFloat16;
    case ScalarType::BFloat16:
      return Dtype::kBFloat16;
    case ScalarType::Float:
      return Dtype::kFloat32;
    case ScalarType::Double:
      return Dtype::kFloat64;
    case ScalarType::ComplexFloat:
      return Dtype::kComplex64;
    case ScalarType::ComplexDouble:
      return Dtype::kComplex128;
    default:
      throw std::runtime_error("structops kernel needs a floating-point or complex tensor");
  }
}

// The dtype that a kernel computes and sums in.
inline ScalarType compute_type(const Tensor& tensor) {
  const ScalarType type = tensor.scalar_type();
  return type == ScalarType::Half || type == ScalarType::BFloat16 ? ScalarType::Float : type;
}

inline Shape shape_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return Shape(sizes.begin(), sizes.end());
}

// `shape` with its last dimensions replaced.
inline Shape ending(Shape shape, size_t dropped, std::initializer_list<int64_t> last) {
  shape.resize(shape.size() - dropped);
  shape.insert(shape.end(), last);
  return shape;
}

inline int32_t dtype_code(ScalarType type) {
  if (type == ScalarType::Bool) return aoti_torch_dtype_bool();
  if (type == ScalarType::Byte) return aoti_torch_dtype_uint8();
  if (type == ScalarType::Char) return aoti_torch_dtype_int8();
  if (type == ScalarType::UInt16) return aoti_torch_dtype_uint16();
  if (type == ScalarType::Short) return aoti_torch_dtype_int16();
  if (type == ScalarType::Int) return aoti_torch_dtype_int32();
  if (type == ScalarType::Long) return aoti_torch_dtype_int64();
  static const int32_t codes[] = {aoti_torch_dtype_float16(),   aoti_torch_dtype_bfloat16(),
                                  aoti_torch_dtype_float32(),   aoti_torch_dtype_float64(),
                                  aoti_torch_dtype_complex64(), aoti_torch_dtype_complex128()};
  return codes[static_cast<int>(dtype_of(type))];
}

// A contiguous tensor on the device of `like`.
inline Tensor empty(const Shape& shape, ScalarType type, const Tensor& like) {
  Shape strides(shape.size());
  uint64_t stride = 1;  // if it wraps, so does the size, which torch refuses
  for (size_t dim = shape.size(); dim-- > 0; stride *= std::max<int64_t>(shape[dim], 1)) {
    strides[dim] = stride;
  }
  return allocate(shape.size(), shape.data(), strides.data(), dtype_code(type), device_index(like));
}

inline Tensor copy_as(const Tensor& tensor, ScalarType type) {
  Tensor copy = empty(shape_of(tensor), type, tensor);
  return torch::stable::copy_(copy, tensor);
}

inline Tensor dense(const Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : copy_as(tensor, tensor.scalar_type());
}

template <class T>
const T* read(const Tensor& tensor) {
  return static_cast<const T*>(tensor.const_data_ptr());
}

template <class T>
T* written(const Gradient& tensor) {
  return tensor ? static_cast<T*>(tensor->mutable_data_ptr()) : nullptr;
}

// `tensor` itself if it is already contiguous, aligned and of this type, else a copy that is.
inline Tensor contiguous_as(const Tensor& tensor, ScalarType type) {
  const bool fits = tensor.scalar_type() == type && tensor.is_contiguous() &&
                    reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kParameterAlignment == 0;
  return fits ? tensor : copy_as(tensor, type);
}

// A tensor as (..., planes, length), where a single plane stands for all. With has_planes false it
// is (..., length). Dimensions before `first_dim` are left to the caller.
inline Rows rows_of(const Tensor& tensor, bool has_planes = true, int64_t first_dim = 0) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  const int64_t bytes = tensor.element_size();
  int64_t dim = sizes.size() - 1;
  Rows rows;
  rows.data = static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
  rows.dtype = dtype_of(tensor.scalar_type());
  rows.length = sizes[dim];
  rows.step = strides[dim] * bytes;
  if (has_planes && sizes[--dim] > 1) rows.plane_stride = strides[dim] * bytes;
  while (--dim >= first_dim) rows.add_dim(sizes[dim], strides[dim] * bytes);
  return rows;
}

// `tensor`, or a contiguous copy if this device's kernels cannot step through its `rows_of`.
inline Tensor readable(const Tensor& tensor, bool has_planes = true, int64_t first_dim = 0) {
  const bool fits = kReadsAnyBatch || rows_of(tensor, has_planes, first_dim).inner.empty();
  return fits ? tensor : copy_as(tensor, tensor.scalar_type());
}

// The dimensions before the last two, with strides in elements. If `inner` is empty, the matrices
// are `outer_stride` apart.
inline Rows batch_of_matrices(const Tensor& tensor) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  Rows batch;
  for (int64_t dim = int64_t(sizes.size()) - 3; dim >= 0; --dim)
    batch.add_dim(sizes[dim], strides[dim]);
  return batch;
}

// Makes `function` the operator torch.ops.structops_<device>.<name>. The strings are literals.
#define STRUCTOPS_BIND(function, name, signature)                                \
  STABLE_TORCH_LIBRARY_FRAGMENT(STRUCTOPS_LIBRARY, m) { m.def(name signature); } \
  STABLE_TORCH_LIBRARY_IMPL(STRUCTOPS_LIBRARY, STRUCTOPS_KEY, m) {               \
    m.impl(name, TORCH_BOX(&function));                                          \
  }                                                                              \
  static_assert(true)

// The Python side words errors for users. These checks keep a kernel within its memory whoever
// calls it.
#define STRUCTOPS_REQUIRE(condition) \
  STD_TORCH_CHECK(condition, "structops kernel needs " #condition)

inline void require_together(const Tensor& a, const Tensor& b) {
  STRUCTOPS_REQUIRE(on_this_device_type(a) && on_this_device_type(b));
  STRUCTOPS_REQUIRE(device_index(a) == device_index(b));
}

inline void require_real(const Tensor& tensor) {
  const ScalarType type = tensor.scalar_type();
  STRUCTOPS_REQUIRE(type == ScalarType::Float || type == ScalarType::Double);
}

// Calls body(T{}) with the type of a tensor that require_real accepts.
template <class Body>
void with_real(const Tensor& tensor, Body body) {
  tensor.scalar_type() == ScalarType::Float ? body(float{}) : body(double{});
}

// Indices as contiguous int64. On a GPU, the kernel must assert the range that is checked here.
inline Tensor indices_below(const Tensor& indices, int64_t size) {
  const ScalarType type = indices.scalar_type();
  STRUCTOPS_REQUIRE(type == ScalarType::Long || type == ScalarType::Int);
  const Tensor wide = contiguous_as(indices, ScalarType::Long);
  if (std::is_same_v<Executor, Gpu>) return wide;
  const int64_t* const first = read<int64_t>(wide);
  STRUCTOPS_REQUIRE(std::all_of(first, first + wide.numel(),
                                [size](int64_t index) { return index >= 0 && index < size; }));
  return wide;
}

inline void require_alike(const Tensor& a, const Tensor& b) {
  require_together(a, b);
  STRUCTOPS_REQUIRE(a.scalar_type() == b.scalar_type());
}

inline void require_alike(const Tensor& tensor, const Tensor& like, const Shape& shape) {
  require_alike(tensor, like);
  STRUCTOPS_REQUIRE(shape_of(tensor) == shape);
}

}  // namespace structops
