#include <stdexcept>
#include <string>

#include "cuda/launch.cuh"

namespace detops::cuda {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  std::string message = std::string("torch_detops: CUDA error: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion) {
    message += ". Reinstall it on this machine, or with this GPU in TORCH_CUDA_ARCH_LIST";
  } else if (status == cudaErrorInsufficientDriver) {
    message += ". Reinstall it with an nvcc of the same major version as torch.version.cuda";
  }
  throw std::runtime_error(message);
}

void set_device(int index) { check(cudaSetDevice(index)); }

void copy(const Context& context, void* to, const void* from, int64_t bytes) {
  if (bytes) check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream_of(context)));
}

void clear(const Context& context, void* memory, int64_t bytes) {
  if (bytes) check(cudaMemsetAsync(memory, 0, bytes, stream_of(context)));
}

void copy_to_host(const Context& context, void* to, const void* from, int64_t bytes) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream_of(context)));
  check(cudaStreamSynchronize(stream_of(context)));
}

}  // namespace detops::cuda
