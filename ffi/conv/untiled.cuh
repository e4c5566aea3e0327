// The kernels of depthwise convolution that use no shared memory, for the passes of polyphase.h.
// They take what does not fit the tiles of depthwise.cuh: very large windows, float64, and a
// channel multiplier in float32.
//
// Neighbouring threads own neighbouring channels, V each. A thread keeps a strip of R targets in
// registers, and loads the R + J - 1 sources that J taps need.
#pragma once

#include "conv/pixel.cuh"
#include "conv/polyphase.h"
#include "jax_ops/launch.cuh"

namespace jax_ops::conv::untiled {

constexpr int kThreads = 128;
// So many blocks fit a multiprocessor, which leaves a thread 128 registers, or 64.
template <typename T, int V>
constexpr int kBlocks = V > 1 || sizeof(T) == 8 ? 4 : 8;

// The bits from `range.x` up to `range.y`.
__device__ __forceinline__ unsigned bits_of(int2 range) {
  return (1u << range.y) - (1u << range.x);
}

// Loads the pixels at `first + i * step` whose bit i is set in `mask`, and leaves the others.
template <typename T, int V, int N>
__device__ __forceinline__ void load_run(Pixel<T, V> (&pixels)[N], const T* array, unsigned first,
                                         unsigned step, unsigned mask) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (mask >> i & 1) pixels[i].load(array + (first + i * step));
  }
}

// How a block's threads share the channels: `lanes` threads for a slice of them, `workers` times.
struct Slices {
  int channels, lanes, workers, count;
  Divisor by_lanes;

  // A slice is short, so that a block has several tiles to share its cache. It wastes few lanes.
  Slices(int channels, int v) : channels(channels), lanes(1) {
    const int vectors = channels / v;
    const auto busy = [&](int n) {
      return double(vectors) / (ceil_div(vectors, n) * n) * (kThreads / n * n);
    };
    lanes = std::min(vectors, 16);
    for (int n = lanes + 1; n <= std::min(vectors, 2 * kWarp); ++n) {
      if (busy(n) > 1.05 * busy(lanes)) lanes = n;
    }
    workers = kThreads / lanes, count = ceil_div(vectors, lanes), by_lanes = Divisor(lanes);
  }

  int64_t blocks(int64_t all_workers) const { return ceil_div(all_workers, workers) * count; }

  // This thread's first channel and its worker's index in the grid. False if it has no channel.
  template <int V>
  __device__ __forceinline__ bool locate(int& channel, int64_t& worker) const {
    unsigned block = blockIdx.x;
    const int own = by_lanes.quotient(threadIdx.x);
    channel = ((take_digit(block, count) - own) * lanes + threadIdx.x) * V;
    worker = int64_t{block} * workers + own;
    return own < workers && channel < channels;
  }
};

// With a multiplier, which takes V = 1: target channel c sums `fan_in` source channels, the first
// of which is `c / fan_out * fan_in`.
struct Fans {
  int in, out;
};

// The convolution or its transpose.
template <typename T, int V, int R, int J>
__global__ void __launch_bounds__(kThreads, kBlocks<T, V>)
    correlate(const __grid_constant__ Pass p, const __grid_constant__ Slices slices, Fans fans,
              const T* __restrict__ source, const T* __restrict__ kernel,
              const Compute<T>* __restrict__ bias, T* __restrict__ target) {
  using Wide = Vector<Compute<T>, V>;
  int channel;
  int64_t index;
  if (!slices.locate<V>(channel, index) || index >= p.tiles) return;
  const Tile tile = p.tile(index);
  if (tile.length == 0) return;
  if (V > 1) fans = {1, 1};
  const Taps z = p.z.taps(tile.z), x = p.x.taps(tile.x);
  const int2 slabs = p.z.inside(z.source, z.count);
  const unsigned step = p.x.source_step * p.x.source_pitch;
  const int tap_step = p.x.tap_step * p.x.tap_pitch;
  const unsigned origin =
      tile.image * p.source_pitch + z.source * p.z.source_pitch + channel / fans.out * fans.in;
  const int first_tap =
      p.z.first_tap + p.y.first_tap + p.x.first_tap + z.tap * p.z.tap_pitch + channel * fans.in;
  unsigned to = p.target_of(tile) + channel;
  Pixel<T, V> window[R + J - 1];

#pragma unroll 1
  for (int row = tile.y; row < tile.y + tile.rows; ++row, to += p.y.target_pitch) {
    const Taps y = p.y.taps(row);
    const int2 rows = p.y.inside(y.source, y.count);
    Compute<T> sums[R][V];
#pragma unroll
    for (int e = 0; e < R * V; ++e) sums[e / V][e % V] = bias ? bias[channel + e % V] : 0;
    // Adds a run of up to J taps along x, for all taps along y.
    const auto add_run = [&](int slab, int m, Taps run, unsigned mask) {
      unsigned from = origin + m + slab * p.z.source_step * p.z.source_pitch +
                      (y.source + rows.x * p.y.source_step) * p.y.source_pitch +
                      run.source * p.x.source_pitch;
      unsigned tap = first_tap + m + slab * p.z.tap_step * p.z.tap_pitch +
                     (y.tap + rows.x * p.y.tap_step) * p.y.tap_pitch + run.tap * p.x.tap_pitch;
#pragma unroll 1
      for (int k = rows.x; k < rows.y; ++k) {
        load_run(window, source, from, step, mask);
        Wide wide[R + J - 1];
        Pixel<T, V> next;
        next.load(kernel + tap);
#pragma unroll
        for (int r = 0; r < R - 1; ++r) wide[r] = window[r].widened();
#pragma unroll
        for (int j = 0; j < J; ++j) {
          if (j > 0 && j >= run.count) break;
          const Wide weight = next.widened();
          if (j + 1 < run.count) next.load(kernel + (tap + (j + 1) * tap_step));
          wide[R - 1 + j] = window[R - 1 + j].widened();
#pragma unroll
          for (int e = 0; e < R * V; ++e) {
            sums[e / V][e % V] += wide[e / V + j].at[e % V] * weight.at[e % V];
          }
        }
        from += p.y.source_step * p.y.source_pitch, tap += p.y.tap_step * p.y.tap_pitch;
      }
    };
    // Four loops as one, which keeps fewer registers alive.
#pragma unroll 1
    for (int slab = slabs.x, m = 0, phase = 0, j = 0; slab < slabs.y && x.count > 0;) {
      const Taps all = phase == 0 ? x : p.x.strided_taps(tile.x, phase);
      const Taps run{all.source + j * p.x.source_step, all.tap + j * p.x.tap_step,
                     min(all.count - j, J)};
      for (auto& pixel : window) pixel = {};
      add_run(slab, m, run, bits_of(p.x.inside(run.source, tile.length + run.count - 1)));
      if ((j += J) < all.count) continue;
      j = 0;
      if (++phase < p.x.phases) continue;
      phase = 0;
      if (V == 1 && ++m < fans.in) continue;
      m = 0, ++slab;
    }
#pragma unroll
    for (int r = 0; r < R; ++r) {
      if (r < tile.length)
        Pixel<T, V>::store(target + (to + r * (p.x.target_step * p.x.target_pitch)), sums[r]);
    }
  }
}

// The kernel's taps in runs of up to J along the sliding axis, and the tiles in `parts` parts.
struct Runs {
  Radix per_phase, phases, along_y, along_z;
  int64_t parts, part_tiles;

  Runs(const Pass& p, int j)
      : per_phase(ceil_div(p.x.longest_run(), j)),
        phases(p.x.phases),
        along_y(p.y.size),
        along_z(p.z.size) {}

  int64_t count() const {
    return int64_t{per_phase.base} * phases.base * along_y.base * along_z.base;
  }
};

// The gradient of the kernel. A thread sums one run of taps over one part of the tiles. The runs
// of a part are neighbours, so that its pixels come from memory once.
template <typename T, int V, int R, int J>
__global__ void __launch_bounds__(kThreads, kBlocks<T, V>)
    sum_products(const __grid_constant__ Pass p, const __grid_constant__ Slices slices,
                 const __grid_constant__ Runs runs, int multiplier, const T* __restrict__ image,
                 const T* __restrict__ features, Compute<T>* __restrict__ partial_sums) {
  using Wide = Vector<Compute<T>, V>;
  int channel;
  int64_t part;
  if (!slices.locate<V>(channel, part)) return;
  const int first = runs.per_phase.take(part) * J, phase = runs.phases.take(part);
  const int y_tap = runs.along_y.take(part), z_tap = runs.along_z.take(part);
  const int count = min(p.x.strided_taps(0, phase).count - first, J);
  if (part >= runs.parts || count <= 0) return;
  const int x_tap = phase + first * p.x.tap_step;
  const auto shift = [](const Axis& axis, int tap) { return tap * axis.dilation - axis.low; };
  const int z_shift = shift(p.z, z_tap), y_shift = shift(p.y, y_tap), x_shift = shift(p.x, x_tap);
  const int own_channel = V > 1 ? channel : channel / multiplier;

  Compute<T> sums[J][V] = {};
  const int64_t end = min((part + 1) * runs.part_tiles, int64_t{p.tiles});
#pragma unroll 1
  for (int index = part * runs.part_tiles; index < end; ++index) {
    const Tile tile = p.tile(index);
    const int z = tile.z * p.z.stride + z_shift, x = tile.x * p.x.stride + x_shift;
    if (tile.length == 0 || !p.z.holds(z)) continue;
    const unsigned mask = bits_of(p.x.inside(x, tile.length + count - 1));
    unsigned y = tile.y * p.y.stride + y_shift, at = p.target_of(tile) + channel;
    const unsigned origin =
        tile.image * p.source_pitch + z * p.z.source_pitch + x * p.x.source_pitch + own_channel;
    Pixel<T, V> window[R + J - 1], given[R];
#pragma unroll 1
    for (int k = 0; k < tile.rows; ++k, y += p.y.stride, at += p.y.target_pitch) {
      if (!p.y.holds(y)) continue;
      load_run(given, features, at, p.x.target_step * p.x.target_pitch, (1u << tile.length) - 1);
      load_run(window, image, origin + y * p.y.source_pitch, p.x.source_step * p.x.source_pitch,
               mask);
      // Taps past the run's end are summed too, which is cheaper than to ask, and then dropped.
      Wide wide[R + J - 1];
#pragma unroll
      for (int j = 0; j < J - 1; ++j) wide[j] = window[j].widened();
#pragma unroll
      for (int r = 0; r < R; ++r) {
        const Wide g = given[r].widened();
        wide[J - 1 + r] = window[J - 1 + r].widened();
#pragma unroll
        for (int e = 0; e < J * V; ++e)
          sums[e / V][e % V] += wide[r + e / V].at[e % V] * g.at[e % V];
      }
    }
  }

  const int64_t size = int64_t{p.z.size} * p.y.size * p.x.size * slices.channels;
  partial_sums += part * size + z_tap * p.z.tap_pitch + y_tap * p.y.tap_pitch + channel;
#pragma unroll
  for (int j = 0; j < J; ++j) {
    if (j >= count) break;
    Pixel<Compute<T>, V>::store(partial_sums + (x_tap + j * p.x.tap_step) * p.x.tap_pitch, sums[j]);
  }
}

}  // namespace jax_ops::conv::untiled
