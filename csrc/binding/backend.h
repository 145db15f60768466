// Allocates outputs on the inputs' device, and runs a problem there.
#pragma once

#include <torch/csrc/stable/library.h>

#include "binding/checks.h"
#include "binding/cuda_call.h"
#include "cpu/dispatch.h"

#define DETOPS_REGISTER_FOR(key, name, function) \
  STABLE_TORCH_LIBRARY_IMPL(torch_detops, key, m) { m.impl(name, TORCH_BOX(&function)); }

// Registers `function` as the kernel of the op `name`, on every device that was built.
#ifdef DETOPS_CUDA
#define DETOPS_REGISTER(name, function) \
  DETOPS_REGISTER_FOR(CPU, name, function) DETOPS_REGISTER_FOR(CUDA, name, function)
#else
#define DETOPS_REGISTER(name, function) DETOPS_REGISTER_FOR(CPU, name, function)
#endif

namespace detops::binding {

struct DTypeInfo {
  DType dtype;
  int32_t torch_code;
  const char* name;
};

// Null for a type that no op reads.
const DTypeInfo* find_dtype(int32_t torch_code);

// A fresh contiguous tensor, uninitialised.
Tensor empty(std::initializer_list<int64_t> sizes, DType dtype, Device device);

// The same for an output that dwarfs the op's work. A large one on the CPU gets the memory of an
// earlier one that was freed, and its storage cannot be resized.
Tensor empty_recycled(std::initializer_list<int64_t> sizes, DType dtype, Device device);

template <class T>
T* data(const Tensor& tensor) {
  return static_cast<T*>(tensor.mutable_data_ptr());
}

// torch's intra-op threads, as set by torch.set_num_threads.
cpu::Pool thread_pool();

template <class Problem>
void run(const Problem& problem, [[maybe_unused]] Device device) {
#ifdef DETOPS_CUDA
  if (runs_on_cuda(device)) {
    CudaCall call(device);
    return cuda::solve(problem, call);
  }
#endif
  cpu::run(problem, thread_pool());
}

// Room on the device for a list whose length only the kernel knows.
class IndexList {
 public:
  IndexList(int64_t capacity, Device device);

  int64_t* count() const { return memory_; }
  int64_t* items() const { return memory_ + 1; }

  // A fresh tensor of the first *count() items. Waits for the device.
  Tensor trimmed() const;

 private:
  Device device_;
  cpu::Buffer<int64_t> host_memory_;  // cheaper than a tensor, which small calls would feel
  std::optional<Tensor> device_memory_;
  int64_t* memory_;
};

}  // namespace detops::binding
