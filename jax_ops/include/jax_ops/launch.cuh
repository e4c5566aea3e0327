// Kernel launches, and the facts about the current device that size them.
#pragma once

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <map>

#include "jax_ops/errors.h"
#include "jax_ops/numbers.h"

namespace jax_ops {

inline int current_device() {
  int device;
  check(cudaGetDevice(&device));
  return device;
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int value;
  check(cudaDeviceGetAttribute(&value, attribute, current_device()));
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

// The bytes of a kernel's own __shared__ variables. Each thread asks the driver once, and so needs
// no lock.
inline size_t static_shared(const void* kernel) {
  thread_local std::map<std::pair<int, const void*>, size_t> known;
  const std::pair key(current_device(), kernel);
  if (const auto found = known.find(key); found != known.end()) return found->second;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
  return known[key] = attributes.sharedSizeBytes;
}

// Lets a kernel have `bytes` of dynamic shared memory on this device, even if with the static that
// makes more than 48 KB. It always asks for all that is left, so that threads that launch one
// kernel with different sizes cannot undo each other.
template <typename... Params>
void allow_shared(void (*kernel)(Params...), size_t bytes) {
  if (bytes == 0) return;
  const size_t fixed = static_shared(reinterpret_cast<const void*>(kernel));
  if (fixed + bytes <= 48 * 1024) return;
  const size_t room = shared_limit() - fixed;
  require(bytes <= room, "a block needs more shared memory than the device has");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, room));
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
