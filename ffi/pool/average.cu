// avg_pool and its adjoint. Both sum over taps, and divide by the sizes of the windows.

#include "pool/walk.cuh"

namespace jax_ops::pool {
namespace {

// How many of a window's taps along one axis count in its divisor, but at least 1.
__device__ __forceinline__ int counted(const Axis& a, unsigned output) {
  const int start = output * a.stride - a.low;
  return max(min(a.size, a.counted_end - start) - max(a.counted_begin - start, 0), 1);
}

// Within one rounding, and without the branch that would keep a loop's loads apart.
template <typename Real>
__device__ __forceinline__ Real quick_inverse(int count) {
  if constexpr (sizeof(Real) == 4) {
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(static_cast<float>(count)));
    return inverse;
  } else {
    return 1.0 / count;
  }
}

template <typename W, typename From, typename To>
__global__ void __launch_bounds__(kThreads, 4)
    avg_pool(const __grid_constant__ Plan p, const From* __restrict__ source,
             To* __restrict__ target) {
  const W walk(p);
  if (walk.idle) return;
  walk.prefetch(source);
  using Real = Compute<To>;
  constexpr int V = W::kLanes;
  Real slots[W::kSlots][V] = {};

  walk.each_tap([&](int, auto offset, int z, int y, int x) {
    Vector<std::conditional_t<W::kIsPacked, From, Real>, V> stored[W::kSlots];
#pragma unroll
    for (int s = 0; s < W::kSlots; ++s) stored[s] = walk.template load<Real>(source, offset, s);
    const int count = (W::kHasRun ? 1 : counted(p.z, z)) * counted(p.y, y) * counted(p.x, x);
    const Real weight = W::kIsBackward ? quick_inverse<Real>(count) : 1;
#pragma unroll
    for (int s = 0; s < W::kSlots; ++s) {
      Real values[V];
      widen(stored[s], values);
#pragma unroll
      for (int v = 0; v < V; ++v) slots[s][v] += weight * values[v];
    }
  });
#pragma unroll
  for (int s = 0; s < W::kSlots; ++s) {
#pragma unroll
    for (Real& sum : slots[s]) sum = walk.has_slot(s) ? sum : 0;
  }

#pragma unroll
  for (int r = 0; r < W::kRun; ++r) {
    Real sums[V];
#pragma unroll
    for (Real& sum : sums) sum = Real(-0.0);  // Unlike 0, adding this takes no instruction.
#pragma unroll
    for (int s = 0; s < W::kSlots; ++s) {
      if (W::link(r, s) < 0) continue;
      const Real weight = W::kIsBackward && W::kHasRun
                              ? quick_inverse<Real>(counted(p.z, 0u + walk.along_z.source + s))
                              : 1;
#pragma unroll
      for (int v = 0; v < V; ++v) sums[v] += weight * slots[s][v];
    }
    if constexpr (!W::kIsBackward) {
      const int count = counted(p.z, 0u + walk.z + r) * counted(p.y, walk.y) * counted(p.x, walk.x);
      const Real weight = Real(1) / count;
#pragma unroll
      for (Real& sum : sums) sum *= weight;
    }
    walk.store(target, r, narrowed<To>(sums));
  }
}

}  // namespace

template <typename From, typename To>
void average(const Problem& problem, bool backward, const From* source, To* target,
             cudaStream_t stream) {
  const auto kernel = [](auto tag) { return avg_pool<typename decltype(tag)::Type, From, To>; };
  if (backward) {
    launch_walk<true, From, To, uint8_t>(problem, stream, kernel, source, target);
  } else {
    launch_walk<false, From, To, uint8_t>(problem, stream, kernel, source, target);
  }
}

#define INSTANTIATE(From, To) \
  template void average(const Problem&, bool, const From*, To*, cudaStream_t);
JAX_OPS_EACH_POOL_SUM(INSTANTIATE)

}  // namespace jax_ops::pool
