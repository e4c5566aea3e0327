// Kernel launches, and the facts about the current device that size them.
#pragma once

#include <algorithm>
#include <climits>
#include <cstdlib>

#include "jax_ops/errors.h"
#include "jax_ops/numbers.h"

namespace jax_ops {

inline int device_attribute(cudaDeviceAttr attribute) {
  int device, value;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

inline int multiprocessors() { return device_attribute(cudaDevAttrMultiProcessorCount); }

// The most shared memory that one block can have, in bytes: 64 KB on a T4, 227 KB on an H100.
// JAX_OPS_SHARED_MEMORY lowers it, so that tests can take a smaller card's paths on a larger one.
inline int shared_limit() {
  static const char* const setting = std::getenv("JAX_OPS_SHARED_MEMORY");
  static const int cap = setting ? std::max(std::atoi(setting), 64 * 1024) : INT_MAX;
  return std::min(device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin), cap);
}

// Lets a kernel have more than 48 KB of shared memory on this device. It always asks for the
// limit, so that threads that launch one kernel with different sizes cannot undo each other.
template <typename... Params>
void allow_shared(void (*kernel)(Params...), size_t bytes) {
  if (bytes <= 48 * 1024) return;
  require(bytes <= static_cast<size_t>(shared_limit()),
          "a block needs more shared memory than the device has");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_limit()));
}

// How many blocks of a kernel the device runs at once.
template <typename... Params>
int resident_blocks(void (*kernel)(Params...), int threads, size_t shared_bytes) {
  allow_shared(kernel, shared_bytes);
  int blocks;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes));
  return std::max(blocks, 1) * multiprocessors();
}

template <typename... Params, typename... Args>
void launch(void (*kernel)(Params...), int64_t blocks, int threads, size_t shared_bytes,
            cudaStream_t stream, Args... args) {
  if (blocks == 0) return;
  require(blocks <= INT_MAX, "the problem needs more blocks than a grid can have");
  allow_shared(kernel, shared_bytes);
  kernel<<<static_cast<unsigned>(blocks), threads, shared_bytes, stream>>>(args...);
  check(cudaGetLastError());
}

// For a kernel in which thread `thread_index()` owns one of `count` items.
template <typename... Params, typename... Args>
void launch_over(void (*kernel)(Params...), int64_t count, cudaStream_t stream, Args... args) {
  constexpr int kThreads = 256;
  launch(kernel, ceil_div(count, kThreads), kThreads, 0, stream, args...);
}

__device__ __forceinline__ int64_t thread_index() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

// Splits the fastest-running digit off a mixed-radix index.
template <typename Index>
__device__ __forceinline__ Index take_digit(Index& index, int64_t radix) {
  const Index rest = index / static_cast<Index>(radix);
  const Index digit = index - rest * static_cast<Index>(radix);
  index = rest;
  return digit;
}

}  // namespace jax_ops
