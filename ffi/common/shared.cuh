// Shared memory: cheap addresses into it, and copies that pass through no register.
#pragma once

#include <cuda_runtime.h>

namespace jax_ops {

// The bytes of shared memory that the card keeps for each block. `shared_limit()` already leaves
// out those of one block.
constexpr int kBlockReserve = 1024;

template <typename T>
__device__ __forceinline__ T* shared_memory() {
  extern __shared__ __align__(16) unsigned char shared_bytes[];
  return reinterpret_cast<T*>(shared_bytes);
}

// A pointer into shared memory that the compiler cannot take apart. With a plain pointer it adds
// the base of shared memory again for every access, where this needs one multiply-add.
template <typename T>
struct SharedPointer {
  unsigned address;

  SharedPointer() = default;
  __device__ explicit SharedPointer(T* pointer) : address(__cvta_generic_to_shared(pointer)) {
    asm("" : "+r"(address));
  }

  __device__ T& at_byte(unsigned offset) const {
    return *static_cast<T*>(__cvta_shared_to_generic(address + offset));
  }
  __device__ T& operator[](unsigned index) const { return at_byte(index * unsigned{sizeof(T)}); }
};

// Starts to copy one value of 4, 8 or 16 bytes. Unless `wanted`, it reads nothing and writes zeros.
// Cards before Ampere have no such copy, and make a plain one. A copy of 16 bytes can draw the 256
// around them into the L2 cache, which is a waste if no thread reads those soon.
template <bool kDrawsNeighbours = true, typename T>
__device__ __forceinline__ void copy_async(T* to, const T* from, bool wanted = true) {
#if __CUDA_ARCH__ < 800
  *to = wanted ? *from : T{};
#else
  const unsigned address = __cvta_generic_to_shared(to);
  const int bytes = wanted ? sizeof(T) : 0;
  if constexpr (sizeof(T) == 16 && !kDrawsNeighbours) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(bytes)
                 : "memory");
  } else if constexpr (sizeof(T) == 16) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(from),
                 "n"(sizeof(T)), "r"(bytes)
                 : "memory");
  }
#endif
}

// Waits for this thread's copies. Other threads see them after the next barrier.
__device__ __forceinline__ void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// The copies that this thread has started since the last call, if any, form a batch.
__device__ __forceinline__ void end_batch() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's batches but the latest `kPending`.
template <int kPending>
__device__ __forceinline__ void await_batches() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// Starts to draw the line at an address of global memory into the L2 cache.
__device__ __forceinline__ void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace jax_ops
