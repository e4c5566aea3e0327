// The forward pass for trees and windows that fit in shared memory, with few values in a leaf.
//
// A block owns 256 pixels of up to 32 output channels, and goes through the input channels. For
// each it stages the trees, and the pixels' windows as [tap][pixel]. A lane's pixels then stay in
// its own bank, whichever taps it takes. A warp owns 128 of the pixels and a quarter of the trees,
// and keeps their sums in registers. Of a leaf with several values, a block takes two.
//
// A deep tree has more bytes than 256 walks read, and only a few such trees fit. A block then takes
// several tiles of 256 pixels in turn, for each time that it stages the trees.
//
// With few pixels, blocks share out the input channels too, and their partial sums are added last.
//
// Shared memory limits the speed: on an H100, its accesses run at three quarters of their peak in
// the benchmark's hinge/base. At depth 12 the nodes fill it, which leaves half the warps of depth
// 10. Where a tree meets few pixels, as the 512 of hinge/late, loading it and storing its gradient
// weigh more.
#pragma once

#include "common/parts.cuh"
#include "hinge/taps.h"
#include "hinge/walk.cuh"

namespace jax_ops::hinge::tiled_forward {

constexpr int kThreads = 256;  // Also the pixels of a tile: a thread stages one window.
constexpr int kWalks = 4;      // Pixels of a thread. So many warps share a pixel.
constexpr int kSums = 8;       // The most trees of a warp, times its tiles.
constexpr int kDeepTiles = 4;
template <int kTiles>
constexpr int kDepthLimit = kTiles == 1 ? 10 : 12;
constexpr int kMaxExtra = 16;  // Each pair of values walks again, which the direct kernel does not.
constexpr int kResultPitch = kThreads + 1;

// The sums over each of `count` shares of the input channels, and a layout for `sum_parts`.
template <typename Real>
struct Parts {
  Mapped<Real> first;
  int count;
  int64_t apart;
  Real* y;

  __device__ Summands<Real, Real> operator()(int64_t i) const { return {first.data + i, y + i}; }
};

template <typename Real, bool kFern, int kValues, int kTiles>
__global__ void __launch_bounds__(kThreads, sizeof(Real) == 4 ? 2 : 1)
    kernel(const __grid_constant__ Problem<Real> p, const __grid_constant__ Taps taps,
           Parts<Real> parts, int chunk) {
  constexpr int kTrees = kSums / kTiles, kPixels = kTiles * kThreads;
  unsigned block = blockIdx.x;
  const int extra = kValues == 1 ? 1 : p.extra;
  const int first_value = take_digit(block, ceil_div(extra, kValues)) * kValues;
  const int first_in_fan = take_digit(block, ceil_div(p.fan_out, chunk)) * chunk;
  const int64_t own_part = take_digit(block, parts.count);
  const int fan = take_digit(block, p.outputs / p.fan_out);
  const int64_t first_pixel = int64_t{take_digit(block, ceil_div(p.pixels(), kPixels))} * kPixels;
  const int tiles =
      kTiles == 1 ? 1 : min(int64_t{kTiles}, ceil_div(p.pixels() - first_pixel, kThreads));
  const int64_t vmap_index = block;
  const int first_output = fan * p.fan_out + first_in_fan;
  const int trees = min(chunk, p.fan_out - first_in_fan);
  const int slots = p.slots(), leaves = p.leaves();

  Real* features = shared_memory<Real>();
  auto* nodes = reinterpret_cast<Node<Real>*>(features + p.window.taps() * kThreads);
  Real* weights = reinterpret_cast<Real*>(nodes + chunk * slots);

  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0), lane = threadIdx.x % kWarp;
  const int share = ceil_div(trees, kWalks);
  const int own_first = warp % kWalks * share, own_trees = min(share, trees - own_first);
  const int column = warp / kWalks * kWalks * kWarp + lane;
  Taps::Place places[kTiles];
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    const Pixel pixel = locate(p, first_pixel + tile * kThreads + threadIdx.x);
    places[tile] = Taps::place(p.window, pixel.corner);
    places[tile].origin += pixel.input;
  }

  const SharedPointer own_features(features + column);
  const auto feature = [&](int w, int tap) { return own_features[tap * kThreads + w * kWarp]; };

  const auto stage_trees = [&](int c) {
    for (int t = warp; t < trees; t += kThreads / kWarp) {
      const int64_t tree = int64_t{first_output + t} * p.fan_in + c;
      const auto* from = reinterpret_cast<const int4*>(p.table[vmap_index] + tree * slots);
      auto* to = reinterpret_cast<int4*>(nodes + t * slots);
      const Real* leaf_values = p.weights[vmap_index] + tree * leaves * extra + first_value;
#pragma unroll 1
      for (int i = lane; i < slots * sizeof(Node<Real>) / 16; i += kWarp) {
        copy_async(to + i, from + i);
      }
#pragma unroll 1
      for (int i = lane; i < leaves; i += kWarp) {
#pragma unroll
        for (int v = 0; v < kValues; ++v) {
          copy_async(weights + (t * leaves + i) * kValues + v, leaf_values + i * extra + v,
                     first_value + v < extra);
        }
      }
    }
  };

  Real sums[kTiles][kValues][kTrees][kWalks] = {};
  const int end = p.fan_in * (own_part + 1) / parts.count;
  for (int c = p.fan_in * own_part / parts.count; c < end; ++c) {
    const Real* plane = p.x[vmap_index] + (fan * p.fan_in + c) * p.window.input_plane();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if (tile >= tiles) break;
      const Real* origin = plane + places[tile].origin;
      taps.for_each(places[tile], [&](int tap, int64_t offset, bool inside) {
        copy_async(features + tap * kThreads + threadIdx.x, origin + offset, inside);
      });
      if (tile == 0) stage_trees(c);
      await_copies();
      __syncthreads();

#pragma unroll
      for (int s = 0; s < kTrees; ++s) {
        if (s >= own_trees) break;
        unsigned leaf[kWalks];
        Least<Real> least[kWalks];
        const SharedPointer tree(nodes + (own_first + s) * slots);
        const SharedPointer values(reinterpret_cast<Vector<Real, kValues>*>(weights) +
                                   (own_first + s) * leaves);
        walk<kFern, 1, kDepthLimit<kTiles>>(tree, p.depth, feature, leaf, least);
#pragma unroll
        for (int w = 0; w < kWalks; ++w) {
          const Vector<Real, kValues> found = values.at_byte(leaf[w] * kValues);
#pragma unroll
          for (int v = 0; v < kValues; ++v) sums[tile][v][s][w] += found.at[v] * least[w].size;
        }
      }
      __syncthreads();
    }
  }

  // The sums pass through shared memory, so that both layouts are written in runs.
  Real* results = shared_memory<Real>();
#pragma unroll
  for (int part = 0; part < kTiles * kValues; ++part) {
    const int tile = part / kValues, v = part % kValues;
    if (tile >= tiles || first_value + v >= extra) continue;
    if (part > 0) __syncthreads();
#pragma unroll
    for (int s = 0; s < kTrees; ++s) {
      if (s >= own_trees) break;
#pragma unroll
      for (int w = 0; w < kWalks; ++w) {
        results[(own_first + s) * kResultPitch + column + w * kWarp] = sums[tile][v][s][w];
      }
    }
    __syncthreads();
    const int64_t start = first_pixel + tile * kThreads;
    Real* to = parts.first[vmap_index] + own_part * parts.apart + first_value + v;
    if (p.channels_last) {
      const int live = min(int64_t{kThreads}, p.pixels() - start);
      to += (start * p.outputs + first_output + lane) * extra;
      for (int i = warp; i < live && lane < trees; i += kThreads / kWarp) {
        to[int64_t{i} * p.outputs * extra] = results[lane * kResultPitch + i];
      }
    } else if (const Pixel pixel = locate(p, start + threadIdx.x); pixel.live) {
      to += (pixel.output + first_output * output_pitch(p)) * extra;
      for (int t = 0; t < trees; ++t) {
        to[t * output_pitch(p) * extra] = results[t * kResultPitch + threadIdx.x];
      }
    }
  }
}

// Launches the kernel, or returns false if the problem does not suit it. `resident` blocks must fit
// on a multiprocessor.
template <int kValues, int kTiles = 1, typename Real>
bool try_launch(const Problem<Real>& p, Mapped<Real> y, Workspace<Real> workspace, int resident,
                cudaStream_t stream) {
  if (p.depth > kDepthLimit<kTiles> || !Taps::fit(p.window)) return false;
  const int64_t window_bytes = int64_t{p.window.taps()} * kThreads * sizeof(Real);
  const int64_t tree_bytes = p.slots() * sizeof(Node<Real>) + p.leaves() * kValues * sizeof(Real);
  const int64_t result_bytes = kResultPitch * sizeof(Real);
  const int64_t room =
      std::min((shared_limit() / resident - kBlockReserve - window_bytes) / tree_bytes,
               shared_limit() / result_bytes);
  if (room < std::min(kWalks, p.fan_out)) return false;

  int most =
      std::min<int64_t>(room < kWalks ? room : room / kWalks * kWalks, kWalks * kSums / kTiles);
  int64_t per_chunk = p.vmap_size * ceil_div(p.pixels(), kTiles * kThreads) *
                      (p.outputs / p.fan_out) * ceil_div(p.extra, kValues);
  // Alone, a block waits for its windows. That pays only if its walks read as many features.
  if (resident == 1 && std::min(most, p.fan_out) * p.depth < p.window.taps()) return false;
  // With few pixels, blocks take fewer channels or trees, so that every multiprocessor has work.
  const int64_t places = resident * multiprocessors();
  const int64_t size = p.vmap_size * p.pixels() * p.outputs * p.extra;
  const int count =
      std::max<int64_t>(std::min<int64_t>({places / (per_chunk * ceil_div(p.fan_out, most)),
                                           p.fan_in, workspace.count / size}),
                        1);
  const Parts<Real> parts{{count > 1 ? workspace.data : y.data, y.stride}, count, size, y.data};
  per_chunk *= count;
  while (most > kWalks && per_chunk * ceil_div(p.fan_out, most - kWalks) <= places) most -= kWalks;
  const int chunks = ceil_div(p.fan_out, most);
  const int chunk = std::min<int>(most, ceil_div(ceil_div(p.fan_out, chunks), kWalks) * kWalks);
  const int64_t blocks = per_chunk * ceil_div(p.fan_out, chunk);
  if (blocks > INT_MAX) return false;
  if (kTiles > 1) {
    // Several tiles must save more on the trees than small chunks lose on the windows.
    const bool heavy = chunk * tree_bytes >= kTiles * window_bytes;
    if (!heavy || p.pixels() < kTiles * kThreads || blocks < multiprocessors()) return false;
  }
  const size_t bytes = std::max(window_bytes + chunk * tree_bytes, chunk * result_bytes);
  launch(p.fern ? kernel<Real, true, kValues, kTiles> : kernel<Real, false, kValues, kTiles>,
         blocks, kThreads, bytes, stream, p, Taps(p.window), parts, chunk);
  if (count > 1) sum_parts<Real>(parts, size, count, size, stream);
  return true;
}

// Deep trees on many pixels.
template <typename Real>
bool try_deep(const Problem<Real>& p, Mapped<Real> y, Workspace<Real> workspace,
              cudaStream_t stream) {
  if constexpr (sizeof(Real) == 4) {
    return p.extra == 1 && p.leaves() > kThreads &&
           (try_launch<1, kDeepTiles>(p, y, workspace, 2, stream) ||
            try_launch<1, kDeepTiles>(p, y, workspace, 1, stream));
  }
  return false;
}

// The best case: one value in a leaf, and two blocks, so that one walks while the other stages.
template <typename Real>
bool try_overlapped(const Problem<Real>& p, Mapped<Real> y, Workspace<Real> workspace,
                    cudaStream_t stream) {
  return p.extra == 1 && try_launch<1>(p, y, workspace, 2, stream);
}

// Wider windows, and leaves of a few values. Those of float64 would not fit in registers.
template <typename Real>
bool try_larger(const Problem<Real>& p, Mapped<Real> y, Workspace<Real> workspace,
                cudaStream_t stream) {
  if (p.extra == 1) return try_launch<1>(p, y, workspace, 1, stream);
  if constexpr (sizeof(Real) == 4) {
    return p.extra <= kMaxExtra && p.fan_out >= kWalks &&
           (try_launch<2>(p, y, workspace, 2, stream) || try_launch<2>(p, y, workspace, 1, stream));
  }
  return false;
}

}  // namespace jax_ops::hinge::tiled_forward
