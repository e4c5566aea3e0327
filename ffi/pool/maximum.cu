// The forward pass of max_pool.

#include "pool/walk.cuh"

namespace jax_ops::pool {
namespace {

// The largest value so far in each lane, and the first tap that held it. A NaN takes over the
// value, but not the tap: `name_first_nans` does that, which keeps a step to three instructions.
template <typename T, typename Winner, int V, bool = sizeof(T) == 2 && V % 4 == 0>
struct Best {
  Compute<T> values[V];
  int taps[V];

  __device__ __forceinline__ void set(Vector<T, V> stored, int tap) {
    widen(stored, values);
#pragma unroll
    for (int v = 0; v < V; ++v) taps[v] = tap;
  }

  // Takes in a later candidate, whose taps count from `first_tap`.
  __device__ __forceinline__ void meet(const Best& later, int first_tap) {
#pragma unroll
    for (int v = 0; v < V; ++v) {
      if (later.values[v] > values[v]) taps[v] = later.taps[v] + first_tap;
      values[v] = max_or_nan(values[v], later.values[v]);
    }
  }

  __device__ __forceinline__ bool has_nan() const {
    bool found = false;
#pragma unroll
    for (int v = 0; v < V; ++v) found |= isnan(values[v]);
    return found;
  }

  __device__ __forceinline__ Vector<T, V> results() const { return narrowed<T>(values); }

  __device__ __forceinline__ Vector<Winner, V> winners() const {
    Vector<Winner, V> stored;
#pragma unroll
    for (int v = 0; v < V; ++v) stored.at[v] = taps[v];
    return stored;
  }
};

// The same with two lanes of a half type in each word.
template <typename T, typename Winner, int V>
struct Best<T, Winner, V, true> {
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  static constexpr unsigned kBoth = 0x10001;
  Vector<unsigned, V / 2> values, taps;

  __device__ __forceinline__ Pair pair(int i) const { return bit_cast<Pair>(values.at[i]); }

  __device__ __forceinline__ void set(Vector<T, V> stored, int tap) {
    values = bit_cast<Vector<unsigned, V / 2>>(stored);
#pragma unroll
    for (int i = 0; i < V / 2; ++i) taps.at[i] = tap * kBoth;
  }

  __device__ __forceinline__ void meet(const Best& later, int first_tap) {
#pragma unroll
    for (int i = 0; i < V / 2; ++i) {
      const unsigned wins = __hgt2_mask(later.pair(i), pair(i));
      taps.at[i] = ((later.taps.at[i] + first_tap * kBoth) & wins) | (taps.at[i] & ~wins);
      values.at[i] = bit_cast<unsigned>(__hmax2_nan(pair(i), later.pair(i)));
    }
  }

  __device__ __forceinline__ bool has_nan() const {
    Pair all = pair(0);
#pragma unroll
    for (int i = 1; i < V / 2; ++i) all = __hmax2_nan(all, pair(i));
    return __hneu2_mask(all, all);
  }

  __device__ __forceinline__ Vector<T, V> results() const { return bit_cast<Vector<T, V>>(values); }

  __device__ __forceinline__ Vector<Winner, V> winners() const {
    Vector<unsigned, V / 4> bytes;
#pragma unroll
    for (int i = 0; i < V / 4; ++i) {
      bytes.at[i] = __byte_perm(taps.at[2 * i], taps.at[2 * i + 1], 0x6420);
    }
    return bit_cast<Vector<Winner, V>>(bytes);
  }
};

// Makes the first NaN the winner, in those of the thread's windows that hold one.
template <typename W, typename T, typename Winner>
__device__ __forceinline__ void name_first_nans(const Plan& p, const W& walk, const T* image,
                                                Winner* winners) {
#pragma unroll 1
  for (int r = 0; r < W::kRun && walk.has_target(r); ++r) {
#pragma unroll 1
    for (int v = 0; v <= walk.last_lane; ++v) {
      const T* lane = image + walk.image * p.source_image + v * (W::kIsPacked ? 1 : p.source_image);
      int first = INT_MAX;
      walk.template each_tap<1>(pixels_of(p.z, walk.z + r), [&](int tap, auto offset, auto...) {
        if (isnan(Compute<T>(lane[offset]))) first = min(first, tap);
      });
      if (first == INT_MAX) continue;
      const decltype(walk.target) offset = walk.target + r * p.z.target_pitch;
      winners[walk.image * p.target_image + offset + v * (W::kIsPacked ? 1 : p.target_image)] =
          first;
    }
  }
}

template <typename W, typename T, typename Winner>
__global__ void __launch_bounds__(kThreads, 4)
    max_pool_forward(const __grid_constant__ Plan p, const T* __restrict__ image,
                     T* __restrict__ result, Winner* __restrict__ winners) {
  const W walk(p);
  if (walk.idle) return;
  walk.prefetch(image);
  constexpr int V = W::kLanes;
  Vector<T, V> nothing;
#pragma unroll
  for (int v = 0; v < V; ++v) nothing.at[v] = T(-kInfinity<float>);

  // A window starts with its first pixel as the winner, so that padding does not win over -inf.
  const int slice_taps = p.y.size * p.x.size;
  const int first_in_slice = walk.along_y.tap * p.x.size + walk.along_x.tap;
  Best<T, Winner, V> slots[W::kSlots];
#pragma unroll
  for (auto& slot : slots) slot.set(nothing, walk.along_z.tap * slice_taps + first_in_slice);

  walk.each_tap([&](int tap, auto offset, auto...) {
    Best<T, Winner, V> pixels[W::kSlots];
#pragma unroll
    for (int s = 0; s < W::kSlots; ++s) pixels[s].set(walk.template load<T>(image, offset, s), tap);
#pragma unroll
    for (int s = 0; s < W::kSlots; ++s) slots[s].meet(pixels[s], 0);
  });

#pragma unroll
  for (int s = 0; s < W::kSlots; ++s) {
    if (!walk.has_slot(s)) slots[s].set(nothing, 0);
  }

  bool has_nan = false;
#pragma unroll
  for (int r = 0; r < W::kRun; ++r) {
    Best<T, Winner, V> best = slots[0];
    if constexpr (W::kHasRun) {
      const int first_slice = min(max(-walk.along_z.source - r * p.z.stride, 0), p.z.size - 1);
      best.set(nothing, first_slice * slice_taps + first_in_slice);
#pragma unroll
      for (int s = 0; s < W::kSlots; ++s) {
        if (W::link(r, s) >= 0) best.meet(slots[s], W::link(r, s) * slice_taps);
      }
    }
    walk.store(result, r, best.results());
    if (winners) walk.store(winners, r, best.winners());
    has_nan |= best.has_nan();
  }
  if (winners && has_nan) name_first_nans(p, walk, image, winners);
}

}  // namespace

template <typename T, typename Winner>
void maximum(const Problem& problem, const T* image, T* result, Winner* winners,
             cudaStream_t stream) {
  const auto kernel = [](auto tag) {
    return max_pool_forward<typename decltype(tag)::Type, T, Winner>;
  };
  launch_walk<false, T, T, Winner>(problem, stream, kernel, image, result, winners);
}

#define INSTANTIATE(T)                                                         \
  template void maximum(const Problem&, const T*, T*, uint8_t*, cudaStream_t); \
  template void maximum(const Problem&, const T*, T*, int32_t*, cudaStream_t);
JAX_OPS_EACH_FLOAT(INSTANTIATE)

}  // namespace jax_ops::pool
