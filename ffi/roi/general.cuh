// Both passes for any problem with channels last. A thread owns V channels of one bin. The forward
// pass also takes planar arrays: RGB images, whose transposition would take as long as the pooling,
// and those for which a card's shared memory is too small in planes.cuh.
//
// Neighbouring threads own a slice of the channels, and all boxes go through one slice before the
// next. A slice of one image stays in the L2 cache, where the whole image would not.
#pragma once

#include "common/accumulator.cuh"
#include "roi/pool.cuh"

namespace jax_ops::roi::general {

constexpr int kThreads = 256;
constexpr int kSliceLanes = 16;

struct Grid {
  int lanes, items;  // Threads of a bin, and bins of a block.
  int64_t slice_blocks, blocks;
  Divisor by_bins, by_columns, by_lanes;

  template <typename T>
  Grid(const Problem<T>& p, int v) : by_bins(p.bins()), by_columns(p.columns) {
    lanes = p.outputs / v < 2 * kSliceLanes ? p.outputs / v : kSliceLanes;
    items = kThreads / lanes, by_lanes = Divisor(lanes);
    slice_blocks = ceil_div(int64_t{p.boxes} * p.bins(), items);
    blocks = slice_blocks * ceil_div(p.outputs / v, lanes);
  }
};

// Calls body(bin, level, offset of the channel in its map, offset in the result) if there is work.
template <int V, bool kAnyLayout, typename T, typename Body>
__device__ __forceinline__ void with_bin(const Problem<T>& p, const Grid& grid, Body body) {
  unsigned slice = blockIdx.x;
  const int own = grid.by_lanes.quotient(threadIdx.x);
  const int64_t item = int64_t{take_digit(slice, grid.slice_blocks)} * grid.items + own;
  const unsigned output = ((slice - own) * grid.lanes + threadIdx.x) * V;
  if (own == grid.items || item >= int64_t{p.boxes} * p.bins() || output >= p.outputs) return;
  const int box = grid.by_bins.quotient(item), bin = item - box * p.bins();
  const int row = grid.by_columns.quotient(bin);
  const int channel = p.mapping == Channels::kSame         ? output
                      : p.mapping == Channels::kBinsInside ? output * p.bins() + bin
                                                           : bin * p.outputs + output;
  const int2 source = source_of(p, box);
  const Level<T>& level = p.level[source.y];
  const int64_t pixels = level.height * level.width;
  body(Bin<Compute<T>>(p, level, spans_of(p, box, row, bin - row * p.columns)), source.y,
       source.x * pixels * p.channels + (kAnyLayout && p.planar_maps ? channel * pixels : channel),
       kAnyLayout && p.planar_result ? (int64_t{box} * p.outputs + output) * p.bins() + bin
                                     : item * p.outputs + output);
}

template <int V, typename T>
__device__ __forceinline__ auto reader(const T* map, int pixel_pitch) {
  return [=](int pixel) {
    return *reinterpret_cast<const Vector<T, V>*>(map + int64_t{pixel} * pixel_pitch);
  };
}

template <typename T, int V, bool kMax, bool kAnyLayout = false>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(const __grid_constant__ Problem<T> p, Grid grid, Pooled<T>* result) {
  // With kAnyLayout, only planar maps give a thread several channels. The pitch is read out here:
  // in the body, nvcc widens it to 64 bits, and the longer products slow RGB images by over 10%.
  const int pixel_pitch = kAnyLayout && (V > 1 || p.planar_maps) ? 1 : p.channels;
  with_bin<V, kAnyLayout>(p, grid, [&](const auto& bin, int level, int64_t from, int64_t to) {
    const T* map = p.level[level].map + from;
    if constexpr (kAnyLayout) {
      const int64_t apart = p.level[level].height * p.level[level].width;
      const auto pooled = bin.template pool<kMax, Pooled<T>, V>([=](int pixel) {
        Vector<T, V> values;
        for (int k = 0; k < V; ++k) values.at[k] = (map + k * apart)[int64_t{pixel} * pixel_pitch];
        return values;
      });
      const int64_t step = p.planar_result ? p.bins() : 1;
      for (int k = 0; k < V; ++k) result[to + k * step] = pooled.at[k];
    } else {
      *reinterpret_cast<Vector<Pooled<T>, V>*>(result + to) =
          bin.template pool<kMax, Pooled<T>, V>(reader<V>(map, pixel_pitch));
    }
  });
}

template <typename T, bool kMax>
__global__ void __launch_bounds__(kThreads)
    backward_kernel(const __grid_constant__ Problem<T> p, const __grid_constant__ Gradients<T> d,
                    Grid grid, Pass pass) {
  with_bin<1, false>(p, grid, [&](const auto& bin, int level, int64_t from, int64_t to) {
    if (!d.accumulators[level].wanted()) return;
    const Compute<T> g = d.cotangent[to];
    const auto read = reader<1>(p.level[level].map + from, p.channels);
    bin.template scatter_gradient<kMax>(g, read, [&](int pixel, Compute<T> term) {
      // As one term of size g, a bin needs the same headroom however many samples it has.
      const int64_t at = from + int64_t{pixel} * p.channels;
      add(d.accumulators[level], pass, 0, at, pass == Pass::kPeak ? g : term);
    });
  });
}

template <typename T, int V = 4>
void forward(const Problem<T>& p, Pooled<T>* result, cudaStream_t stream) {
  if constexpr (V > 1) {
    bool suits = p.mapping != Channels::kBinsInside && p.outputs % V == 0;
    suits &= V == 3 || !p.planar_maps;
    suits &= aligned_to(alignof(Vector<Pooled<T>, V>), result);
    for (const auto& level : p.level) suits &= aligned_to(alignof(Vector<T, V>), level.map);
    // Three channels take three accesses, and pay only where a thread then has a whole RGB pixel.
    if (!suits || (V == 3 && p.outputs > V)) return forward<T, V - 1>(p, result, stream);
  }
  const Grid grid(p, V);
  auto kernel = p.max ? forward_kernel<T, V, true> : forward_kernel<T, V, false>;
  if constexpr (V == 3 || (V == 1 && sizeof(T) > 1)) {
    if (p.planar_maps || (V == 1 && p.planar_result)) {
      kernel = p.max ? forward_kernel<T, V, true, true> : forward_kernel<T, V, false, true>;
    }
  }
  launch(kernel, grid.blocks, kThreads, 0, stream, p, grid, result);
}

template <typename T>
void backward(const Problem<T>& p, Gradients<T> d, cudaStream_t stream) {
  for (auto& accumulator : d.accumulators)
    accumulator.expect_terms(4 * int64_t{p.boxes} * p.bins(), 1);
  const Grid grid(p, 1);
  accumulate<Compute<T>>(
      {d.accumulators, d.accumulators + p.levels}, d.deterministic, stream, [&](Pass pass) {
        const auto kernel = p.max ? backward_kernel<T, true> : backward_kernel<T, false>;
        launch(kernel, grid.blocks, kThreads, 0, stream, p, d, grid, pass);
      });
}

}  // namespace jax_ops::roi::general
