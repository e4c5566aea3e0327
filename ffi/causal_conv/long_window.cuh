// Windows of any length, in one kernel for the result and one for all gradients.
//
// A block is one warp, and a lane takes a few neighbouring channels through a band, a *group* of
// steps at a time. It slides those past a *chunk* of taps at a time, so each value that it loads
// serves a whole group. A step comes from memory once, ahead of its turn, and then from the caches.
//
// A group and a chunk make 32 pairs of a step and a tap. Each lane tests whether one of them lies
// within a sequence, and a ballot tells all lanes which products to skip.
//
// The warp goes from the last step to the first. The backward pass then already has the
// pre-activation's gradient at the later steps, which it keeps in a ring. One slide along those
// gives the gradients of both `x` and the kernel.
#pragma once

#include "activations/formulas.cuh"
#include "causal_conv/bands.cuh"
#include "causal_conv/strip.cuh"

namespace jax_ops::causal {

constexpr int kGroup = 8, kChunk = kWarp / kGroup;

// Up to this many taps, the ring and the partial sums are in shared memory. More would leave room
// for too few warps, and so stay in scratch space.
constexpr int kMaxSharedTaps = 16;

// The rows of shared memory that every launch has: a group, the bias, and the bias's gradient.
constexpr int kStagedRows = kGroup + 2;

// The compiler would widen `pitch` once, and then need three multiplications for each row.
template <typename U>
__device__ __forceinline__ U* row_at(U* origin, int row, int pitch) {
  int64_t offset = int64_t{row} * pitch;
#ifdef __CUDA_ARCH__
  asm("mul.wide.s32 %0, %1, %2;" : "=l"(offset) : "r"(row), "r"(pitch));
#endif
  return origin + offset;
}

template <typename U, typename Real, int V>
__device__ __forceinline__ void load(const U* from, Real (&values)[V]) {
  widen(*reinterpret_cast<const Vector<U, V>*>(from), values);
}

// Adds the products if `wanted` is not zero. Given an `if`, the compiler branches around some.
template <typename Real, int V>
__device__ __forceinline__ void add_products_if(unsigned wanted, Real (&sums)[V],
                                                const Real (&a)[V], const Real (&b)[V]) {
#ifdef __CUDA_ARCH__
  if constexpr (V == 4) {
    asm("{ .reg .pred p; setp.ne.u32 p, %12, 0;"
        "@p fma.rn.f32 %0, %4, %8, %0; @p fma.rn.f32 %1, %5, %9, %1;"
        "@p fma.rn.f32 %2, %6, %10, %2; @p fma.rn.f32 %3, %7, %11, %3; }"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "f"(a[0]), "f"(a[1]), "f"(a[2]), "f"(a[3]), "f"(b[0]), "f"(b[1]), "f"(b[2]), "f"(b[3]),
          "r"(wanted));
    return;
  }
#endif
  if (wanted) add_products(sums, a, b);
}

// A lane has V channels. `ring_size` is a power of two, and at least `taps - 1`.
template <typename T, int V>
__global__ void __launch_bounds__(kWarp, V * sizeof(Compute<T>) > 4 ? 12 : 20)
    long_window(const __grid_constant__ Problem<T> p, const Bands bands, int ring_size,
                bool in_shared) {
  using Real = Compute<T>;
  constexpr int kWidth = kWarp * V;
  const Place place(bands);
  const int lane = threadIdx.x, own_step = lane % kGroup, own_lag = lane / kGroup;
  const int first = place.column * kWidth, pitch = p.channels;
  const bool backward = p.cotangent, idle = first + lane * V >= pitch;
  const int channel = idle ? first : first + lane * V;
  const auto store = [&](auto* to, const Real(&values)[V]) {
    const auto pack = narrowed<std::decay_t<decltype(*to)>>(values);
    if (!idle) *reinterpret_cast<std::decay_t<decltype(pack)>*>(to) = pack;
  };

  const Real* kernel = p.kernel + place.vmap_index * p.taps * pitch + channel;
  const auto tap_of = [&](int lag) { return max(p.taps - 1 - lag, 0); };

  // Values pass through shared memory where a loop over the group should not be unrolled.
  Real* const staged = shared_memory<Real>() + lane * V;
  Real *const bias = staged + kGroup * kWidth, *const bias_sum = bias + kWidth;
  {
    Real values[V] = {};
    store(bias_sum, values);
    if (p.bias) load(p.bias + place.vmap_index * pitch + channel, values);
    store(bias, values);
  }

  const auto band_sums = [&] {
    return p.scratch + place.scratch_row(bands, p.taps + 1) * pitch + channel;
  };
  Real *sums = nullptr, *ring = nullptr;
  const int work_pitch = in_shared ? kWidth : pitch;
  if (backward) {
    if (in_shared) {
      sums = staged + kStagedRows * kWidth, ring = sums + p.taps * kWidth;
    } else {
      const int64_t all_sums = p.vmap_size * bands.count * (p.taps + 1);
      sums = band_sums();
      ring = p.scratch + (all_sums + place.scratch_row(bands, ring_size)) * pitch + channel;
    }
#pragma unroll 1
    for (int i = -p.taps; i < ring_size; ++i) {
      store(i < 0 ? row_at(sums, ~i, work_pitch) : row_at(ring, i, work_pitch), {});
    }
  }
  const auto ring_row = [&](int s) { return row_at(ring, s & (ring_size - 1), work_pitch); };

  place.each_run(p, bands, [&](const Run<T>& run) {
    const int stop = backward ? run.horizon() : run.end, oldest = run.oldest();
    const int owned = backward ? run.oldest_owned() : run.begin;
    const int64_t origin = run.offset(0) + channel, state_end = run.state_offset(0) + channel;
    const T *const x_origin = p.x + origin, *const state_origin = p.state + state_end;
    // No window reaches a step before the oldest, so any value will do there.
    const auto input = [&](int s) {
      s = max(s, oldest);
      return row_at(s < 0 ? state_origin : x_origin, s, pitch);
    };
    const Span kept = run.kept();
    int next_start = stop;  // Of the first sequence that starts after the group.

#pragma unroll 1
    for (int t = stop - kGroup; t + kGroup > owned; t -= kGroup) {
      const int step = t + own_step, coming = step - 2 * kGroup;
      const int part = first + own_lag * (kWidth / kChunk);
      if (part < pitch && coming >= run.begin) {
        const int64_t at = origin - channel + part;
        prefetch_line(row_at(p.x + at, max(coming - p.taps, 0), pitch));
        if (backward) prefetch_line(row_at(p.cotangent + at, coming, pitch));
      }
      Real window[kChunk + kGroup][V], z[kGroup][V], weights[kChunk][V];
#pragma unroll
      for (int i = 0; i < kGroup; ++i) load(input(t + i), window[kChunk + i]), load(bias, z[i]);

      // Bit 0 is for the group's last step, and higher ones are for earlier steps.
      const auto starts_from = [&](int s) {
        return __ballot_sync(kAllLanes, run.starts_sequence(s - lane));
      };
      const unsigned starts = starts_from(t + kGroup - 1);
      const int own_bit = kGroup - 1 - own_step;
      int reach = min(step - oldest, p.taps - 1);
      if (starts >> own_bit) reach = min(reach, __ffs(starts >> own_bit) - 1);
#pragma unroll 1
      for (int back = kWarp - kGroup + 1; p.ids && back < min(p.taps - 1, t); back += kWarp) {
        const unsigned earlier = starts_from(t - back);
        if (earlier) reach = min(reach, own_step + back + __ffs(earlier) - 1);
      }

#pragma unroll 1
      for (int lag = 0; lag < p.taps; lag += kChunk) {
#pragma unroll
        for (int l = 0; l < kChunk; ++l) {
          load(input(t - lag - kChunk + l), window[l]);
          load(row_at(kernel, tap_of(lag + l), pitch), weights[l]);
        }
        const unsigned pairs = __ballot_sync(kAllLanes, lag + own_lag <= reach);
#pragma unroll
        for (int pair = 0; pair < kWarp; ++pair) {
          const int i = pair % kGroup, l = pair / kGroup;
          add_products_if(pairs & 1u << pair, z[i], weights[l], window[kChunk + i - l]);
        }
#pragma unroll
        for (int i = kGroup * V - 1; i >= 0; --i)
          window[kChunk + i / V][i % V] = window[i / V][i % V];
      }

#pragma unroll
      for (int i = 0; i < kGroup; ++i) store(staged + i * kWidth, z[i]);
#pragma unroll 1
      for (int i = max(run.begin - t, 0); i < kGroup; ++i) {
        Real values[V];
        typename activations::Formulas<T>::Point points[V];
        load(staged + i * kWidth, values);
        activations::evaluate<T>(p.activation, values, points);
#pragma unroll
        for (int c = 0; c < V; ++c) values[c] = backward ? points[c].slope : points[c].value;
        if (backward) {
          store(staged + i * kWidth, values);
        } else {
          store(row_at(p.y + origin, t + i, pitch), values);
        }
      }
      if (!backward) continue;

      // From here on, the window holds the pre-activation's gradient at the steps from `t + lag`.
      Real x[kGroup][V], d_x[kGroup][V] = {}, d_bias[V];
      load(bias_sum, d_bias);
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        Real slopes[V];
        load(input(t + i), x[i]), load(staged + i * kWidth, slopes);
        load(row_at(p.cotangent + origin, max(t + i, 0), pitch), window[i]);
#pragma unroll
        for (int c = 0; c < V; ++c) {
          window[i][c] = activations::pull_back(p.activation, slopes[c], window[i][c]);
          if (run.begin <= t + i && t + i < run.end) d_bias[c] += window[i][c];
        }
        store(staged + i * kWidth, window[i]);
      }
      store(bias_sum, d_bias);

      // An input meets the steps that follow it in its sequence. Those of the state have no result.
      const auto first_of = [&](unsigned bits) {
        return bits ? t + kGroup - kWarp + __clz(bits) : next_start;
      };
      const int ahead = min(first_of(starts & ((1 << own_bit) - 1)) - step, p.taps);
      const int lags = owned <= step && step < run.end ? ahead : 0;
      next_start = first_of(starts & ((1 << kGroup) - 1));
#pragma unroll 1
      for (int lag = 0; lag < p.taps && t < run.end; lag += kChunk) {
        const auto sum_row = [&](int l) { return row_at(sums, tap_of(lag + l), work_pitch); };
        Real d_weights[kChunk][V];
#pragma unroll
        for (int l = 0; l < kChunk; ++l) {
          load(row_at(kernel, tap_of(lag + l), pitch), weights[l]);
          load(ring_row(t + lag + kGroup + l), window[kGroup + l]);
          load(sum_row(l), d_weights[l]);
        }
        const unsigned pairs =
            __ballot_sync(kAllLanes, -step <= lag + own_lag && lag + own_lag < lags);
#pragma unroll
        for (int pair = 0; pair < kWarp; ++pair) {
          const int i = pair % kGroup, l = pair / kGroup;
          add_products_if(pairs & 1u << pair, d_x[i], weights[l], window[i + l]);
          add_products_if(pairs & 1u << pair, d_weights[l], x[i], window[i + l]);
        }
        // Lags past the last share its row, so it must be written after them.
#pragma unroll
        for (int l = kChunk - 1; l >= 0; --l) store(sum_row(l), d_weights[l]);
#pragma unroll
        for (int i = 0; i < kGroup * V; ++i) window[i / V][i % V] = window[kChunk + i / V][i % V];
      }

      // A ring that is shorter than the group keeps the earliest steps.
#pragma unroll
      for (int i = kGroup - 1; i >= 0; --i) load(staged + i * kWidth, window[i]);
#pragma unroll
      for (int i = kGroup - 1; i >= 0; --i) store(ring_row(t + i), window[i]);
      const bool any_kept = t < kept.end && kept.begin < t + kGroup;
      if (p.d_x && run.begin <= t && t + kGroup <= run.end && !any_kept) {
#pragma unroll
        for (int i = 0; i < kGroup; ++i) store(row_at(p.d_x + origin, t + i, pitch), d_x[i]);
        continue;
      }
#pragma unroll
      for (int i = 0; i < kGroup; ++i) store(staged + i * kWidth, d_x[i]);
#pragma unroll 1
      for (int s = max(t, owned); s < min(t + kGroup, run.end); ++s) {
        Real values[V] = {};
        if (kept.holds(s)) load(row_at(p.d_next_state + state_end, s - kept.end, pitch), values);
#pragma unroll
        for (int c = 0; c < V; ++c) values[c] += staged[(s - t) * kWidth + c];
        if (T* to = run.gradient(s)) store(to + channel, values);
      }
    }

    if (!p.next_state || run.end < p.steps) return;
#pragma unroll 1
    for (int s = p.steps - (p.taps - 1); s < p.steps; ++s) {
      Real values[V] = {};
      if (kept.holds(s)) load(input(s), values);
      store(row_at(p.next_state + state_end, s - p.steps, pitch), values);
    }
  });

  if (!backward) return;
#pragma unroll 1
  for (int tap = in_shared ? 0 : p.taps; tap <= p.taps; ++tap) {
    Real values[V];
    load(tap < p.taps ? staged + (kStagedRows + tap) * kWidth : bias_sum, values);
    store(row_at(band_sums(), tap, pitch), values);
  }
}

template <typename T, int V>
void launch_long_window(const Problem<T>& p, cudaStream_t stream) {
  const auto kernel = long_window<T, V>;
  const int ring_size = 1 << ceil_log2(p.taps - 1);
  const bool in_shared = p.cotangent && p.taps <= kMaxSharedTaps;
  const int rows = kStagedRows + (in_shared ? p.taps + ring_size : 0);
  const size_t shared = rows * kWarp * V * sizeof(Compute<T>);
  const int64_t space = p.cotangent ? int64_t{p.taps} + 1 + (in_shared ? 0 : ring_size) : 0;
  const Bands bands = cut_into_bands(p, kWarp * V, resident_blocks(kernel, kWarp, shared), space);
  launch(kernel, p.vmap_size * bands.count * bands.columns, kWarp, shared, stream, p, bands,
         ring_size, in_shared);
  launch_sum_bands(p, bands, stream);
}

}  // namespace jax_ops::causal
