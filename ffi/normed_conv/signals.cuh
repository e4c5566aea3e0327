// How the warps of a block wait for each other, on Hopper.
#pragma once

#include <cstdint>

#include "common/shared.cuh"
#include "jax_ops/numbers.h"

namespace jax_ops::normed_conv {

// The lanes of a warp that arrive at a signal. After `__syncwarp` one stands for all. Racecheck
// does not follow that step, and would report what the others have read or written.
#ifdef JAX_OPS_RACECHECK
constexpr int kArrivals = kWarp;
#else
constexpr int kArrivals = 1;
#endif

// Some warps raise it again and again, and others wait for that. It is a word of shared memory.
class Signal {
 public:
  __device__ __forceinline__ explicit Signal(int index)
      : address_(SharedPointer<uint64_t>(shared_memory<uint64_t>() + index).address) {}

  // One thread calls this, before a barrier.
  __device__ __forceinline__ void expect(int warps) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address_), "r"(warps * kArrivals)
                 : "memory");
  }

  // All of a warp calls it. Those who wait then see what it has written.
  __device__ __forceinline__ void raise() const {
    __syncwarp();
    if (threadIdx.x % (kWarp / kArrivals)) return;
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address_) : "memory");
  }

  // Waits until all have raised it for the time with this parity. It starts as if after time -1.
  __device__ __forceinline__ void await(int parity) const {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, %2; "
        "@!done bra again; }" ::"r"(address_),
        "r"(parity), "r"(kPatience)
        : "memory");
  }

 private:
  static constexpr unsigned kPatience =
      1000000;  // The nanoseconds that a warp may sleep at a time.

  unsigned address_;
};

// A barrier among some warps. Each such set has its own number, from 1 on.
__device__ __forceinline__ void meet(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// All warps of a warpgroup give up registers, or wait for more.
template <int kCount, bool kMore>
__device__ __forceinline__ void set_registers() {
  if constexpr (kMore) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
  }
}

}  // namespace jax_ops::normed_conv
