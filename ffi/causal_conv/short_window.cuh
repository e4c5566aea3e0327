// Windows of up to four taps, in one pass over memory for the result and one for all gradients.
//
// A block is one warp, which takes a strip of channels through a band one step at a time. The taps,
// the window and the sums stay in registers. That leaves none for loads that are under way, so the
// coming steps are copied into a ring of slots in shared memory. The loop then need not be
// unrolled, and one copy of each activation and each reach serves every step.
//
// The backward pass computes the pre-activation again. Each step adds to the gradients of the steps
// in its window, and the oldest of those is then complete.
//
// In half types the backward pass has little time for instructions. So its usual case, `swish` on
// aligned arrays, has a *steady* loop for the steps away from any start, end or state, with the
// tests for those compiled out.
#pragma once

#include "activations/formulas.cuh"
#include "causal_conv/bands.cuh"
#include "causal_conv/strip.cuh"

namespace jax_ops::causal {

constexpr int kShortTaps = 4;
constexpr int kStages = 4;  // The steps in the ring.

// The warps on a multiprocessor that the registers must allow.
template <typename T, bool kBackward>
constexpr int kShortWarps = !kBackward       ? 16
                            : sizeof(T) == 2 ? 8
                                             : 12;

// Calls `body` with the reach as a constant, so that skipping a tap costs no instruction.
template <int kMost = kShortTaps - 1, typename Body>
__device__ __forceinline__ void with_reach(int reach, Body body) {
  if constexpr (kMost > 0) {
    if (reach < kMost) return with_reach<kMost - 1>(reach, body);
  }
  body(std::integral_constant<int, kMost>{});
}

// Moves each row to the next lag.
template <typename Real, int kLags, int V>
__device__ __forceinline__ void age(Real (&rows)[kLags][V]) {
#pragma unroll
  for (int i = kLags * V - 1; i >= V; --i) rows[i / V][i % V] = rows[i / V - 1][i % V];
}

// Arrays are indexed by lag: 0 is the current step, and so the kernel's last tap.
template <typename T, bool kBackward>
__global__ void __launch_bounds__(kWarp, kShortWarps<T, kBackward>)
    short_window(const __grid_constant__ Problem<T> p, const Bands bands, bool packed) {
  using Real = Compute<T>;
  constexpr int K = kShortTaps, V = kPack<T>;
  constexpr int kArrays = kBackward ? 2 : 1;
  const Place place(bands);
  const Strip<T, V> strip(place.column, p.channels, packed);
  const int channel = strip.channel;
  const T* arrays[kArrays] = {p.x};
  if constexpr (kBackward) arrays[1] = p.cotangent;
  const bool usual = packed && p.activation == activations::Name::swish && p.d_x;

  Real weights[K][V] = {}, bias[V] = {}, d_weights[K][V] = {}, d_bias[V] = {};
#pragma unroll
  for (int lag = 0; lag < K; ++lag) {
    const int64_t tap = (place.vmap_index + 1) * p.taps - 1 - lag;
    if (lag < p.taps) strip.load(p.kernel + tap * p.channels + channel, weights[lag]);
  }
  if (p.bias) strip.load(p.bias + place.vmap_index * p.channels + channel, bias);

  place.each_run(p, bands, [&](const Run<T>& run) {
    const int stop = kBackward ? run.horizon() : run.end, owned = run.oldest_owned();
    int64_t at = run.offset(run.begin) + channel;
    // A step's packs may stick out of the array if it lies within this many steps of either end.
    const int margin = p.channels < V ? V : 1;
    const int64_t before = run.row * p.steps, after = p.vmap_size * p.batch * p.steps - before;
    const int inner_begin = max(margin - before, int64_t{0});
    const int inner_end = min(after - margin, int64_t{stop});
    // Each step is one group of copies, even past the end, so that a wait can count them.
    const auto fetch = [&](const Strip<T, V>& lanes, int t, int64_t from, int stage) {
      if (t < stop) lanes.fetch(stage * kArrays, arrays, from, inner_begin <= t && t < inner_end);
      commit_copies();
    };
    __syncwarp();
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i) {
      fetch(strip, run.begin + i, at + int64_t{i} * p.channels, i);
    }

    // Between steps, lag 0 of these is free, and lag 1 is the step that has just been taken.
    Real window[K][V] = {}, d_window[K][V] = {};
#pragma unroll
    for (int lag = 1; lag < K; ++lag) {
      const int s = run.begin - lag;
      if (lag < p.taps && s >= run.oldest()) strip.load(run.input(s) + channel, window[lag]);
    }

    const Span kept = kBackward ? run.kept() : Span{0, 0};
    const auto add_d_next_state = [&](int s, Real(&sums)[V]) {
      if (!kept.holds(s)) return;
      Real values[V];
      strip.load(p.d_next_state + run.state_offset(s - kept.end) + channel, values);
#pragma unroll
      for (int i = 0; i < V; ++i) sums[i] += values[i];
    };

    int t = run.begin, reach = run.reach(t) - 1, stage = 0, free_stage = kStages - 1;
    unsigned starts = 0;  // A bit for each of the coming steps that starts a sequence.
    const auto take_step = [&](auto is_steady) {
      constexpr bool kSteady = is_steady.value;
      Strip<T, V> lanes = strip;
      lanes.packed |= kSteady;
      await_groups<kStages - 2>();
      if (!kSteady) __syncwarp();  // The lanes of a packed strip read only their own copies.
      fetch(lanes, t + kStages - 1, at + int64_t{kStages - 1} * p.channels, free_stage);
      Real step[kArrays][V], z[V];
      lanes.read(stage * kArrays, arrays, at, step);
      free_stage = stage, stage = stage + 1 == kStages ? 0 : stage + 1;
      reach = kSteady ? K - 1 : starts & 1 ? 0 : min(reach + 1, p.taps - 1);

#pragma unroll
      for (int i = 0; i < V; ++i) {
        window[0][i] = step[0][i], z[i] = fma(weights[0][i], step[0][i], bias[i]);
      }
#pragma unroll
      for (int lag = 1; lag < K; ++lag) {
        if (lag <= reach) add_products(z, weights[lag], window[lag]);
      }
      typename activations::Formulas<T>::Point points[V];
      if constexpr (kSteady) {
#pragma unroll
        for (int i = 0; i < V; ++i) points[i] = activations::Formulas<T>::swish(z[i]);
      } else {
        activations::evaluate<T>(p.activation, z, points);
      }

      if constexpr (kBackward) {
        Real d_z[V], complete[V];
#pragma unroll
        for (int i = 0; i < V; ++i) {
          const auto name = kSteady ? activations::Name::swish : p.activation;
          d_z[i] = activations::pull_back(name, points[i].slope, step[1][i]);
        }
        const bool summed = kSteady || t < run.end;  // Later steps belong to another band's sums.
        if (summed) {
#pragma unroll
          for (int i = 0; i < V; ++i) d_bias[i] += d_z[i];
#pragma unroll
          for (int lag = 0; lag < K; ++lag) {
            if (lag == 0 || lag <= reach) add_products(d_weights[lag], d_z, window[lag]);
          }
        }
        with_reach(reach, [&](auto seen) {
#pragma unroll
          for (int i = K * V - 1; i >= 0; --i) {
            const int lag = i / V, c = i % V;
            const Real sum = d_window[lag][c];
            (lag == K - 1 ? complete[c] : d_window[(lag + 1) % K][c]) =
                lag <= seen.value ? fma(weights[lag][c], d_z[c], sum) : sum;
          }
        });
        const int done = t - (K - 1);
        if (!kSteady) add_d_next_state(done, complete);
        if (kSteady || done >= run.begin) {
          if (kSteady || p.d_x) lanes.store(p.d_x + at - int64_t{K - 1} * p.channels, complete);
        } else if (done >= owned && p.d_state) {
          lanes.store(p.d_state + run.state_offset(done) + channel, complete);
        }
      } else {
#pragma unroll
        for (int i = 0; i < V; ++i) z[i] = points[i].value;
        lanes.store(p.y + at, z);
      }
      age(window);
      ++t, at += p.channels, starts >>= 1;
    };

#pragma unroll 1
    while (t < stop) {
      starts = __ballot_sync(kAllLanes, run.starts_sequence(t + strip.lane));
      const int pause = min(t + kWarp, stop);
#pragma unroll 1
      while (t < pause) {
        take_step(std::false_type{});
        if constexpr (kBackward && sizeof(T) == 2) {
          if (!usual || reach < K - 1 || t < run.begin + K - 1) continue;
          int steady_end = min(min(pause, run.end), starts ? t + __ffs(starts) - 1 : pause);
          if (t - (K - 1) < kept.end) steady_end = min(steady_end, kept.begin + K - 1);
#pragma unroll 1
          while (t < steady_end) take_step(std::true_type{});
        }
      }
    }

    // What is left in the window: the last gradients, or at the end of a row the next state.
    if (!kBackward && !(p.next_state && stop == p.steps)) return;
#pragma unroll 1
    for (int lag = K - 1; lag > 0; --lag) {
      Real values[V];
      if constexpr (kBackward) {
        const int s = stop - lag;
#pragma unroll
        for (int i = 0; i < V; ++i) values[i] = d_window[K - 1][i];
        add_d_next_state(s, values);
        if (owned <= s && s < run.end && run.gradient(s)) {
          strip.store(run.gradient(s) + channel, values);
        }
        age(d_window);
      } else {
#pragma unroll
        for (int i = 0; i < V; ++i) values[i] = lag - 1 <= reach ? window[K - 1][i] : 0;
        if (lag < p.taps) strip.store(p.next_state + run.state_offset(-lag) + channel, values);
        age(window);
      }
    }
  });

  if (!kBackward || !(p.d_kernel || p.d_bias)) return;
  Real* sums = p.scratch + (place.scratch_row(bands, p.taps + 1) + p.taps) * p.channels + channel;
  strip.store(sums, d_bias);
#pragma unroll
  for (int lag = 0; lag < K; ++lag) {
    if (lag < p.taps) strip.store(sums - int64_t{lag + 1} * p.channels, d_weights[lag]);
  }
}

template <typename T, bool kBackward>
void launch_short_window(const Problem<T>& p, cudaStream_t stream) {
  constexpr int V = kPack<T>;
  constexpr size_t kShared = kStages * (kBackward ? 2 : 1) * Strip<T, V>::kSlot * sizeof(T);
  const auto kernel = short_window<T, kBackward>;
  const int blocks = resident_blocks(kernel, kWarp, kShared);
  const Bands bands = cut_into_bands(p, kWarp * V, blocks, kBackward ? p.taps + 1 : 0);
  launch(kernel, p.vmap_size * bands.count * bands.columns, kWarp, kShared, stream, p, bands,
         is_packed(p, V));
  if (kBackward) launch_sum_bands(p, bands, stream);
}

}  // namespace jax_ops::causal
