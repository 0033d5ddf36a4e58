// The part of a binding that differs between the CPU library and the CUDA one. Like operator.h,
// it is for bindings alone.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <atomic>
#include <exception>

#include "common/cpu/huge_pages.h"
#include "common/executor.h"
#include "common/strided_rows.h"

namespace structops {

using torch::stable::Tensor;

#ifdef STRUCTOPS_CUDA

// Kernels load 16 bytes of a parameter at once, and step from row to row by one stride.
constexpr int kParameterAlignment = 16;
constexpr bool kReadsAnyBatch = false;

inline int32_t device_type() { return aoti_torch_device_type_cuda(); }
inline int32_t device_index(const Tensor& tensor) { return tensor.get_device_index(); }
inline bool on_this_device_type(const Tensor& tensor) { return tensor.is_cuda(); }
inline void prepare_memory(const Tensor&, double) {}

#else

constexpr int kParameterAlignment = 1;
constexpr bool kReadsAnyBatch = true;

inline int32_t device_type() { return aoti_torch_device_type_cpu(); }
inline int32_t device_index(const Tensor&) { return 0; }
inline bool on_this_device_type(const Tensor& tensor) { return tensor.is_cpu(); }

inline void prepare_memory(const Tensor& fresh, double elements) {
  if (elements * bytes_of(Dtype::kComplex128) < kLeastHugeBytes) return;  // without asking torch
  prefer_huge_pages(fresh.mutable_data_ptr(), fresh.numel() * fresh.element_size());
}

#endif

// This way round the dispatcher saves a fifth of a tiny call. It drops the cause of a failure, so
// the Python side knows one by these words.
inline Tensor allocate(int64_t dims, const int64_t* sizes, const int64_t* strides, int32_t dtype,
                       int32_t index) {
  double elements = 1;
  for (int64_t dim = 0; dim < dims; ++dim) elements *= sizes[dim];
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(dims, sizes, strides, dtype, device_type(), index, &handle)) {
    STD_TORCH_CHECK(false, "structops cannot allocate ", elements, " elements");
  }
  Tensor fresh(handle);
  prepare_memory(fresh, elements);
  return fresh;
}

#ifdef STRUCTOPS_CUDA

// Makes a tensor's device the current one for as long as it lives, and lends out that device's
// current stream. The stable ABI cannot ask whether torch is in deterministic mode, so operators
// that sum across blocks have a last argument named `deterministic`, which the loader fills in.
class Device {
 public:
  explicit Device(const Tensor& tensor, bool deterministic = false)
      : guard_(device_index(tensor)),
        gpu_{device_index(tensor), nullptr, deterministic, &working_memory} {
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(gpu_.device, &gpu_.stream));
  }

  Executor executor() const { return gpu_; }

 private:
  struct TensorMemory : Gpu::Memory {
    explicit TensorMemory(const Tensor& bytes) : owner(bytes) {
      data = static_cast<char*>(bytes.mutable_data_ptr());
    }
    Tensor owner;
  };

  static std::unique_ptr<Gpu::Memory> working_memory(int device, int64_t bytes) {
    const int64_t stride = 1;
    return std::make_unique<TensorMemory>(
        allocate(1, &bytes, &stride, aoti_torch_dtype_uint8(), device));
  }

  torch::stable::accelerator::DeviceGuard guard_;
  Gpu gpu_;
};

#else

// Lends out torch's threads. CPU kernels are always deterministic.
class Device {
 public:
  explicit Device(const Tensor&, bool = false) {}

  Executor executor() const {
    return {static_cast<int>(torch::stable::get_num_threads()), &launch};
  }

 private:
  // torch would turn a job's exception into an error code, and lose what it says.
  static void launch(int64_t jobs, Threads::Body body, const void* context) {
    std::atomic<bool> failed{false};
    std::exception_ptr first;
    torch::stable::parallel_for(0, jobs, 1, [&](int64_t begin, int64_t end) {
      try {
        for (int64_t job = begin; job < end; ++job) body(context, job);
      } catch (...) {
        if (!failed.exchange(true)) first = std::current_exception();
      }
    });
    if (first) std::rethrow_exception(first);
  }
};

#endif

}  // namespace structops
