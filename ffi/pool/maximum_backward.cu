// The backward pass of max_pool: each pixel sums the cotangents of the windows that it won.
//
// That takes a comparison for every window over the pixel. With the 27 of the benchmark's pool/i3d,
// memory is not the limit: an H200 takes as long as an H100. A pass for each axis makes only 9, but
// with its float32 sums in between, both passes take 1.8 times as long.

#include "pool/walk.cuh"

namespace jax_ops::pool {
namespace {

// Bytes that came in one access are compared in their word, which takes one instruction.
template <bool kPacked, typename Winner, int V>
__device__ __forceinline__ bool won(Vector<Winner, V> winners, int lane, int tap) {
  if constexpr (kPacked && V >= 4) {
    const unsigned word = bit_cast<Vector<unsigned, V / 4>>(winners).at[lane / 4];
    unsigned differing;  // (word ^ taps) & byte. The compiler would share the first step.
    asm("lop3.b32 %0, %1, %2, %3, 0x28;"
        : "=r"(differing)
        : "r"(word), "r"(tap * 0x01010101u), "r"(0xffu << lane % 4 * 8));
    return differing == 0;
  } else {
    return winners.at[lane] == tap;
  }
}

template <typename W, typename From, typename To, typename Winner>
__global__ void __launch_bounds__(kThreads, 4)
    max_pool_backward(const __grid_constant__ Plan p, const From* __restrict__ cotangent,
                      const Winner* __restrict__ winners, To* __restrict__ gradient) {
  const W walk(p);
  if (walk.idle) return;
  walk.prefetch(cotangent);
  walk.prefetch(winners);
  constexpr int V = W::kLanes;
  const int slice_taps = p.y.size * p.x.size;
  Compute<To> sums[W::kRun][V] = {};

  walk.each_tap([&](int tap, auto offset, auto...) {
    Vector<std::conditional_t<W::kIsPacked, From, Compute<To>>, V> stored[W::kSlots];
    Vector<std::conditional_t<W::kIsPacked, Winner, int>, V> taps[W::kSlots];
#pragma unroll
    for (int s = 0; s < W::kSlots; ++s) {
      stored[s] = walk.template load<Compute<To>>(cotangent, offset, s);
      taps[s] = walk.template load<int>(winners, offset, s);
    }
#pragma unroll
    for (int s = 0; s < W::kSlots; ++s) {
      Compute<To> values[V];
      widen(stored[s], values);
#pragma unroll
      for (int r = 0; r < W::kRun; ++r) {
        if (W::link(r, s) < 0) continue;
        const int own = walk.has_slot(s) ? tap + W::link(r, s) * slice_taps : kNoTap;
#pragma unroll
        for (int v = 0; v < V; ++v) {
          if (won<W::kIsPacked>(taps[s], v, own)) sums[r][v] += values[v];
        }
      }
    }
  });
#pragma unroll
  for (int r = 0; r < W::kRun; ++r) walk.store(gradient, r, narrowed<To>(sums[r]));
}

}  // namespace

template <typename From, typename To, typename Winner>
void maximum_backward(const Problem& problem, const From* cotangent, const Winner* winners,
                      To* gradient, cudaStream_t stream) {
  const auto kernel = [](auto tag) {
    return max_pool_backward<typename decltype(tag)::Type, From, To, Winner>;
  };
  launch_walk<true, From, To, Winner>(problem, stream, kernel, cotangent, winners, gradient);
}

#define INSTANTIATE(From, To)                                                                     \
  template void maximum_backward(const Problem&, const From*, const uint8_t*, To*, cudaStream_t); \
  template void maximum_backward(const Problem&, const From*, const int32_t*, To*, cudaStream_t);
JAX_OPS_EACH_POOL_SUM(INSTANTIATE)

}  // namespace jax_ops::pool
