// A soft cap on a pack of logits, and its part in their gradient.
//
// Arithmetic, and not memory, limits a loss with a cap, as it does a divergence. On an H100
// instructions issue in 70 to 85% of the cycles, and the unit for exponentials and reciprocals is
// busy in 50 to 70%.
#pragma once

#include "common/cap.h"
#include "common/floats.cuh"

namespace jax_ops {

// In half types `tanh` would take longer than the logits take to move. So they get it from one
// exponential and one reciprocal, whose error is about bound * 2**-22 even for a small logit. Up to
// this bound, that is less than a half type has rounded off any logit above 0.04.
constexpr float kMostQuickCap = 64;

// Calls run(whether the kernel must be able to cap, as a type). A cap's code is most of a loop, and
// to jump over it for each pack holds up the few warps that a block of long rows has. So bfloat16,
// the type of a language model's logits, has kernels without it. They set their cap to none.
template <typename T, typename Run>
void dispatch_cap(bool capped, Run run) {
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    if (!capped) return run(std::false_type{});
  }
  run(std::true_type{});
}

// A masked class stays -inf.
template <typename T, typename Real, int N>
__device__ __forceinline__ void apply_cap(Cap<Real> cap, Real (&x)[N]) {
  if (cap.bound == 0) return;
  if constexpr (sizeof(T) == 2) {
    if (cap.bound <= kMostQuickCap) {
      for (float& value : x) {
        float share;
        asm("rcp.approx.ftz.f32 %0, %1;"
            : "=f"(share)
            : "f"(1 + quick_exp(value, 2 * cap.inverse)));
        value = value == -kInfinity<Real> ? value : fma(-2 * cap.bound, share, cap.bound);
      }
      return;
    }
  }
  for (Real& value : x) {
    const Real capped = cap.bound * tanh(value * cap.inverse);
    value = value == -kInfinity<Real> ? value : capped;
  }
}

// Turns the gradient of the capped logits `y` into that of the given ones.
template <typename Real, int N>
__device__ __forceinline__ void through_cap(Cap<Real> cap, const Real (&y)[N],
                                            Real (&gradient)[N]) {
  if (cap.bound == 0) return;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    gradient[i] *= (cap.bound - y[i]) * cap.inverse * (1 + y[i] * cap.inverse);
  }
}

}  // namespace jax_ops
