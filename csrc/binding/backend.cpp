#include "binding/backend.h"

#include <dlfcn.h>
#include <torch/csrc/stable/ops.h>

#include <thread>

#include "cpu/spare_blocks.h"

namespace detops::binding {
namespace {

// In the order of DType.
const DTypeInfo kDTypes[] = {
    {DType::kBool, aoti_torch_dtype_bool(), "bool"},
    {DType::kUInt8, aoti_torch_dtype_uint8(), "uint8"},
    {DType::kInt8, aoti_torch_dtype_int8(), "int8"},
    {DType::kInt16, aoti_torch_dtype_int16(), "int16"},
    {DType::kInt32, aoti_torch_dtype_int32(), "int32"},
    {DType::kInt64, aoti_torch_dtype_int64(), "int64"},
    {DType::kFloat16, aoti_torch_dtype_float16(), "float16"},
    {DType::kBFloat16, aoti_torch_dtype_bfloat16(), "bfloat16"},
    {DType::kFloat32, aoti_torch_dtype_float32(), "float32"},
    {DType::kFloat64, aoti_torch_dtype_float64(), "float64"},
};

void launch(int workers, void (*work)(void*, int), void* context) {
#ifdef __SANITIZE_THREAD__  // it cannot see OpenMP's barriers
  std::vector<std::thread> threads;
  for (int i = 0; i < workers; ++i) threads.emplace_back(work, context, i);
  for (std::thread& thread : threads) thread.join();
#else
  torch::stable::parallel_for(0, workers, 1, [=](int64_t i, int64_t) { work(context, i); });
#endif
}

struct ContiguousLayout {
  ContiguousLayout(std::initializer_list<int64_t> sizes, DType dtype)
      : rank(sizes.size()),
        torch_dtype(kDTypes[static_cast<int>(dtype)].torch_code),
        bytes(element_bytes(dtype)) {
    for (int64_t i = rank - 1, stride = 1; i >= 0; --i) {
      strides[i] = stride;
      stride *= max<int64_t>(sizes.begin()[i], 1);
      bytes *= sizes.begin()[i];
    }
  }

  int64_t rank, strides[8];
  int32_t torch_dtype;
  size_t bytes;
};

bool is_cpu(Device device) { return device.type == aoti_torch_device_type_cpu(); }

// The stable ABI's torch_from_blob. It is looked up by name, as torch 2.10 lacks it.
using FromBlob = AOTITorchError(void* data, int64_t rank, const int64_t* sizes,
                                const int64_t* strides, int64_t offset, int32_t dtype,
                                int32_t device_type, int32_t device_index, AtenTensorHandle* result,
                                int32_t layout, const uint8_t* metadata, int64_t metadata_size,
                                void (*deleter)(void* data, void* context), void* context);
const auto from_blob = reinterpret_cast<FromBlob*>(dlsym(RTLD_DEFAULT, "torch_from_blob"));

}  // namespace

const DTypeInfo* find_dtype(int32_t torch_code) {
  for (const DTypeInfo& info : kDTypes) {
    if (info.torch_code == torch_code) return &info;
  }
  return nullptr;
}

// This call is several times cheaper than stable::new_empty, which goes through the dispatcher.
Tensor empty(std::initializer_list<int64_t> sizes, DType dtype, Device device) {
  const ContiguousLayout layout(sizes, dtype);
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(layout.rank, sizes.begin(), layout.strides,
                                                  layout.torch_dtype, device.type, device.index,
                                                  &handle));
  Tensor tensor(handle);
  if (layout.bytes >= 1 << 21 && is_cpu(device))
    cpu::prefer_huge_pages(tensor.mutable_data_ptr(), layout.bytes);
  return tensor;
}

Tensor empty_recycled(std::initializer_list<int64_t> sizes, DType dtype, Device device) {
  const ContiguousLayout layout(sizes, dtype);
  if (layout.bytes < cpu::kSmallestSpareBlock || layout.bytes > cpu::kLargestSpareBlock ||
      !from_blob || !is_cpu(device)) {
    return empty(sizes, dtype, device);
  }
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(from_blob(
      cpu::take_block(layout.bytes), layout.rank, sizes.begin(), layout.strides, 0,
      layout.torch_dtype, device.type, device.index, &handle, aoti_torch_layout_strided(), nullptr,
      0, [](void* memory, void*) { cpu::return_block(memory); }, nullptr));
  return Tensor(handle);
}

cpu::Pool thread_pool() { return {static_cast<int>(torch::stable::get_num_threads()), launch}; }

IndexList::IndexList(int64_t capacity, Device device) : device_(device) {
  if (runs_on_cuda(device)) {
    device_memory_ = empty({1 + capacity}, DType::kInt64, device);
    memory_ = data<int64_t>(*device_memory_);
  } else {
    host_memory_.reserve(1 + capacity);
    memory_ = host_memory_.data();
  }
}

Tensor IndexList::trimmed() const {
#ifdef DETOPS_CUDA
  if (device_memory_) {
    const CudaCall call(device_);
    int64_t size;
    cuda::copy_to_host(call, &size, count(), sizeof(size));
    Tensor result = empty({size}, DType::kInt64, device_);
    cuda::copy(call, data<int64_t>(result), items(), size * sizeof(int64_t));
    return result;
  }
#endif
  Tensor result = empty({*count()}, DType::kInt64, device_);
  std::copy_n(items(), *count(), data<int64_t>(result));
  return result;
}

}  // namespace detops::binding
