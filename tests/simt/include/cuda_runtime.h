// The part of CUDA that kernels may use, for a host compiler. What is missing is missing on
// purpose.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "simt.h"

#define __global__
#define __device__
#define __launch_bounds__(threads)
#define __forceinline__ inline __attribute__((always_inline))

#define __syncthreads() static_cast<void>(::simt::meet_block(false, __FILE__, __LINE__))
#define __syncthreads_count(flag) ::simt::meet_block(flag, __FILE__, __LINE__)
#define __syncthreads_or(flag) static_cast<int>(::simt::meet_block(flag, __FILE__, __LINE__) != 0)
#define __syncwarp() static_cast<void>(::simt::meet_warp(~0u, 0, __FILE__, __LINE__))
#define __ballot_sync(lanes, flag) ::simt::meet_warp(lanes, !!(flag), __FILE__, __LINE__).nonzero
#define __shfl_sync(lanes, value, source) ::simt::shuffle(lanes, value, source, __FILE__, __LINE__)

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __clzll(long long bits) { return bits ? __builtin_clzll(bits) : 64; }

#define SIMT_ATOMIC(name, result)                                                \
  template <class T>                                                             \
  T name(T* address, T value) {                                                  \
    static_assert(std::is_integral_v<T>, "float atomics depend on their order"); \
    const T old = *address;                                                      \
    *address = result;                                                           \
    return old;                                                                  \
  }

SIMT_ATOMIC(atomicAdd, old + value)
SIMT_ATOMIC(atomicMin, value < old ? value : old)
SIMT_ATOMIC(atomicMax, value > old ? value : old)
SIMT_ATOMIC(atomicOr, old | value)

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidConfiguration,
  cudaErrorInsufficientDriver,
  cudaErrorNoKernelImageForDevice,
  cudaErrorUnsupportedPtxVersion,
};
enum cudaMemcpyKind { cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice };
using cudaStream_t = struct CUstream_st*;

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }

inline cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t) {
  std::memset(memory, value, bytes);
  return cudaSuccess;
}

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                                   cudaStream_t) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}
