// The backward pass for trees and windows that fit in shared memory, with few values in a leaf.
//
// A block owns one input channel, up to 32 of its trees, and a run of tiles of 32 pixels. Each
// warp takes a tile at a time and walks it along diagonals: lane i keeps tree i, and in step s
// has pixel i ^ s. No two lanes ever share a tree or a pixel. With trees stored as [slot][lane]
// and windows as [tap][pixel], no load has a bank conflict, and a warp adds to its private
// gradients without atomics. With fewer than 32 trees, several lanes keep copies of one.
//
// The block adds its sums to the gradients with atomics, or stores them for partials.cuh.
// Most taps of a wide window get no gradient. So each walk may instead scatter its term straight to
// the gradient of `x`, which makes room for more warps.
//
// The warps' private gradients fill shared memory, and that limits the speed. An H100 has room for
// 9 warps on a multiprocessor in the benchmark's hinge/base, and for 5 in hinge/3d-k5.
#pragma once

#include <optional>

#include "common/accumulator.cuh"
#include "hinge/columns.cuh"
#include "hinge/partials.cuh"
#include "hinge/runs.cuh"

namespace jax_ops::hinge::tiled_backward {

constexpr int kMaxWarps = 12;
constexpr int kMinWarps = 2;
constexpr int kDepthLimit = 9;
constexpr int kMaxExtra = 4;
constexpr int kWide = 8;            // Walks side by side, when there are at least as many trees.
constexpr int kMaxWarpTiles = 256;  // Bounds the length of a sum, and so its rounding error.

struct Plan {
  int chunk;  // The trees of a block: a power of two.
  int warps;
  bool scatter;
  int slab;      // The input channels of one launch.
  int64_t runs;  // How many blocks split the tiles between them.
  size_t shared_bytes;
};

// Rows of 32 values in a warp's own memory: the gradients of weights, thresholds and windows,
// then the windows and the cotangents.
template <typename Real>
JAX_OPS_INLINE int64_t warp_rows(const Problem<Real>& p, int chunk, bool scatter) {
  return p.rows() + (scatter ? 1 : 2) * int64_t{p.window.taps()} + chunk * p.extra;
}

template <typename Real, bool kFern, int kWalks, bool kSeveralValues = false, bool kScatter = false>
__global__ void __launch_bounds__(kMaxWarps* kWarp, kWalks == 1 && sizeof(Real) == 4 ? 2 : 1)
    kernel(const __grid_constant__ Problem<Real> p, const __grid_constant__ Gradients<Real> d,
           const __grid_constant__ Taps window_taps, Plan plan, Pass pass,
           const __grid_constant__ Partials<Real> partials) {
  const int extra = kSeveralValues ? p.extra : 1, values = p.leaves() * extra;
  const int chunk = plan.chunk, slots = p.slots(), taps = p.window.taps();
  unsigned block = blockIdx.x;
  const int in_slab = take_digit(block, partials.channels);
  const int chunk_index = take_digit(block, partials.chunks);
  const int channel = partials.first_channel + in_slab, first_in_fan = chunk_index * chunk;
  const int64_t run = take_digit(block, plan.runs);
  const int64_t vmap_index = block;
  const int first_output = channel / p.fan_in * p.fan_out + first_in_fan;
  const int trees = min(chunk, p.fan_out - first_in_fan);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0), lane = threadIdx.x % kWarp;
  const int own = lane & (chunk - 1);
  const int64_t tree = int64_t{first_output + own} * p.fan_in + channel % p.fan_in;

  auto* nodes = shared_memory<Node<Real>>();
  Real* weights = reinterpret_cast<Real*>(nodes + slots * kWarp);
  Real* private_memory = weights + values * kWarp;
  const int warp_pitch = warp_rows(p, chunk, kScatter) * kWarp, summed_taps = kScatter ? 0 : taps;
  Real* d_weights = private_memory + warp * warp_pitch;
  Real* d_thresholds = d_weights + values * kWarp;
  Real* d_features = d_thresholds + slots * kWarp;
  Real* features = d_features + summed_taps * kWarp;
  Real* cotangents = features + taps * kWarp;
  const Columns<Real> columns(window_taps, private_memory + plan.warps * warp_pitch, kWarp);

  // A spare tree has NaN thresholds, and a spare pixel NaN features: neither makes a gradient.
  for (int s = warp; s < slots; s += plan.warps) {
    if (own < trees) {
      copy_async(nodes + s * kWarp + lane, p.table[vmap_index] + tree * slots + s);
    } else {
      nodes[s * kWarp + lane] = {kNan<Real>, 0};
    }
  }
  for (int l = warp; l < values; l += plan.warps) {
    copy_async(weights + l * kWarp + lane, p.weights[vmap_index] + tree * values + l, own < trees);
  }
  for (int row = 0; row < values + slots + summed_taps; ++row) d_weights[row * kWarp + lane] = 0;
  await_copies();
  __syncthreads();

  // A tile's cotangents keep their layout: [pixel][tree] or [tree][pixel], for each value.
  const int pixel_pitch = p.channels_last ? chunk : 1;
  const SharedPointer own_cotangents(cotangents + (p.channels_last ? own : own * kWarp));
  const int64_t plane = channel * p.window.input_plane();
  const auto stage = [&](int64_t tile) {
    const Pixel pixel = locate(p, tile * kWarp + lane);
    for (int e = 0; e < extra; ++e) {
      const Real* from = d.cotangent[vmap_index] + first_output * output_pitch(p) * extra + e;
      Real* to = cotangents + e * chunk * kWarp + lane;
      if (p.channels_last) {
        const int64_t first = tile * kWarp + lane / chunk;
        const int remaining = own < trees ? min(int64_t{kWarp}, p.pixels() - first) : 0;
        const int apart = kWarp / chunk;
        from += (first * p.outputs + own) * extra;
        for (int i = 0; i < chunk; ++i, from += int64_t{apart} * p.outputs * extra) {
          copy_async(to + i * kWarp, from, i * apart < remaining);
        }
      } else {
        from += pixel.output * extra;
        for (int i = 0; i < chunk; ++i, from += output_pitch(p) * extra) {
          copy_async(to + i * kWarp, from, i < trees);
        }
      }
    }
    Taps::Place place = Taps::place(p.window, pixel.corner);
    place.origin += pixel.input + plane;
    if (pixel.live) {
      columns.fill(features + lane, p.x[vmap_index], place);
    } else {
      for (int tap = 0; tap < taps; ++tap) features[tap * kWarp + lane] = kNan<Real>;
    }
    return place;
  };

  const SharedPointer own_nodes(nodes + lane);
  const SharedPointer own_weights(weights + lane), own_d_weights(d_weights + lane),
      own_d_thresholds(d_thresholds + lane);
  const int64_t tiles = ceil_div(p.pixels(), kWarp);
  const int64_t end = tiles * (run + 1) / plan.runs;
  int64_t tile = tiles * run / plan.runs + warp;
  Taps::Place next{};
  if (tile < end) next = stage(tile);
  while (tile < end) {
    const Taps::Place place = next;
    await_copies();
    __syncwarp();
    for (int step = 0; step < chunk; step += kWalks) {
      unsigned leaf[kWalks];
      Hinge<Real> hinge[kWalks];
      SharedPointer<Real> window[kWalks];
#pragma unroll
      for (int w = 0; w < kWalks; ++w) window[w] = SharedPointer(features + (lane ^ (step + w)));
      const auto feature = [&](int w, int tap) { return window[w][tap * kWarp]; };
      walk<kFern, kWarp, kDepthLimit>(own_nodes, p.depth, feature, leaf, hinge);

      // The first value of a leaf is added below, together with the other gradients.
      Real to_weight[kWalks], to_size[kWalks], to_margin[kWalks];
#pragma unroll 1
      for (int e = extra - 1; e >= 0; --e) {
        const auto at = [&](int w) { return leaf[w] * extra + e * kWarp * unsigned{sizeof(Real)}; };
#pragma unroll
        for (int w = 0; w < kWalks; ++w) {
          const Real g = own_cotangents[e * chunk * kWarp + (lane ^ (step + w)) * pixel_pitch];
          const Real product = g * own_weights.at_byte(at(w));
          to_size[w] = e == extra - 1 ? product : to_size[w] + product;
          to_weight[w] = hinge[w].sound() ? g * fabs(hinge[w].margin) : 0;
        }
        if (e == 0) break;
#pragma unroll
        for (int w = 0; w < kWalks; ++w) own_d_weights.at_byte(at(w)) += to_weight[w];
      }
#pragma unroll
      for (int w = 0; w < kWalks; ++w) {
        const Real slope = hinge[w].slope(to_size[w]);
        to_margin[w] = hinge[w].sound() ? slope : 0;
      }
#pragma unroll
      for (int w = 0; w < kWalks; ++w) {
        Real& a = own_d_weights.at_byte(leaf[w] * extra);
        Real& b = own_d_thresholds.at_byte(hinge[w].slot);
        const Real new_a = a + to_weight[w], new_b = b - to_margin[w];
        if constexpr (!kScatter) {
          window[w][(hinge[w].tap - taps) * kWarp] += to_margin[w];  // In d_features.
        }
        a = new_a, b = new_b;
        if constexpr (!kScatter) __syncwarp();  // The pixel passes to another lane.
      }
      if (kScatter && d.x.wanted()) {
#pragma unroll
        for (int w = 0; w < kWalks; ++w) {
          const Taps::Place its{__shfl_xor_sync(kAllLanes, place.origin, step + w),
                                __shfl_xor_sync(kAllLanes, place.outside, step + w)};
          columns.scatter(d.x.values[vmap_index], its, hinge[w].tap, to_margin[w]);
        }
      }
    }
    if constexpr (kScatter) __syncwarp();  // The next tile replaces the windows.

    const int64_t pixel = tile * kWarp + lane;
    tile += plan.warps;
    if (tile < end) next = stage(tile);
    if (summed_taps == 0 || !d.x.wanted()) continue;
    if (partials.trees) {
      Real* to = partials.columns(p, vmap_index, in_slab, chunk_index) + pixel;
      columns.drain(d_features + lane, to, tiles * kWarp);
    } else {
      columns.drain(d_features + lane, d.x, pass, vmap_index, place);
    }
  }
  __syncthreads();

  // Sum over the warps and over the copies of a tree, in a fixed order. The totals replace the
  // trees, with each row in another order, so that a warp can read a column as well as a row.
  const int rows = values + slots;
  const auto total = [](int row, int t) -> Real& {
    return shared_memory<Real>()[row * kWarp + (t ^ row % kWarp)];
  };
  for (int row = warp; row < rows; row += plan.warps) {
    Real sum = 0;
    for (int w = 0; w < plan.warps; ++w) sum += private_memory[w * warp_pitch + row * kWarp + lane];
    for (int apart = chunk; apart < kWarp; apart *= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, apart);
    total(row, lane) = sum;
  }
  __syncthreads();

  for (int t = warp; t < trees; t += plan.warps) {
    const int64_t its_tree = int64_t{first_output + t} * p.fan_in + channel % p.fan_in;
#pragma unroll 1
    for (int row = lane; row < rows; row += kWarp) {
      const Real sum = total(row, t);
      if (partials.trees) {
        partials.tree(p, vmap_index, run, in_slab, first_in_fan + t)[row] = sum;
      } else {
        add_to_tree(p, d, pass, vmap_index, its_tree, row, sum);
      }
    }
  }
}

template <typename Real>
auto kernel_for(const Problem<Real>& p, const Plan& plan) {
  if constexpr (sizeof(Real) == 4) {
    if (plan.scatter)
      return p.fern ? kernel<Real, true, kWide, false, true>
                    : kernel<Real, false, kWide, false, true>;
    if (p.extra > 1)
      return p.fern ? kernel<Real, true, kWide, true> : kernel<Real, false, kWide, true>;
  }
  if (plan.chunk >= kWide) return p.fern ? kernel<Real, true, kWide> : kernel<Real, false, kWide>;
  return p.fern ? kernel<Real, true, 1> : kernel<Real, false, 1>;
}

template <typename Real>
int64_t fewest_runs(const Problem<Real>& p, const Plan& plan) {
  return ceil_div(p.pixels(), kWarp * plan.warps * kMaxWarpTiles);
}

template <typename Real>
int64_t blocks_per_run(const Problem<Real>& p, const Plan& plan, int channels) {
  return p.vmap_size * channels * ceil_div(p.fan_out, plan.chunk);
}

template <typename Real>
int64_t choose_runs(const Problem<Real>& p, const Plan& plan, int64_t limit) {
  const int resident = resident_blocks(kernel_for(p, plan), plan.warps * kWarp, plan.shared_bytes);
  return best_runs(ceil_div(p.pixels(), kWarp), fewest_runs(p, plan), limit,
                   blocks_per_run(p, plan, plan.slab), plan.warps, resident);
}

// Empty if the problem does not suit the kernel.
template <typename Real>
std::optional<Plan> make_plan(const Problem<Real>& p, bool reproducible) {
  if (p.depth > kDepthLimit || !Taps::fit(p.window)) return std::nullopt;
  // Leaves of several values leave room for few warps, and in float64 for too few.
  const bool several = sizeof(Real) == 4 && p.extra <= kMaxExtra && p.fan_out > kWide / 2;
  if (p.extra > 1 && !several) return std::nullopt;
  Plan plan;
  // Wider chunks stage the windows less often. Take a narrower one if it saves a fifth of the
  // walks.
  const auto padded = [&](int chunk) { return ceil_div(p.fan_out, chunk) * chunk; };
  plan.chunk = 1 << ceil_log2(std::min(p.fan_out, kWarp));
  while (plan.chunk > kWide && 5 * padded(plan.chunk / 2) <= 4 * padded(plan.chunk))
    plan.chunk /= 2;
  plan.scatter = sizeof(Real) == 4 && !reproducible && p.extra == 1 && plan.chunk >= kWide &&
                 p.window.taps() > 2 * plan.chunk;

  const int64_t table_bytes =
      (p.slots() * sizeof(Node<Real>) + p.weight_rows() * sizeof(Real)) * kWarp +
      Columns<Real>::shared_bytes(p.window);
  const int64_t warp_bytes = warp_rows(p, plan.chunk, plan.scatter) * kWarp * sizeof(Real);
  const int64_t room = (shared_limit() - table_bytes) / warp_bytes;
  if (room < kMinWarps) return std::nullopt;

  const int64_t tiles = ceil_div(p.pixels(), kWarp);
  plan.warps = std::min<int64_t>({room, kMaxWarps, std::max<int64_t>(tiles, kMinWarps)});
  plan.shared_bytes = table_bytes + plan.warps * warp_bytes;
  plan.slab = p.channels;
  plan.runs = choose_runs(p, plan, tiles);
  if (plan.runs * blocks_per_run(p, plan, p.channels) > INT_MAX) return std::nullopt;
  return plan;
}

template <typename Real>
void run_slab(const Problem<Real>& p, const Gradients<Real>& d, const Plan& plan, Pass pass,
              const Partials<Real>& partials, cudaStream_t stream) {
  launch(kernel_for(p, plan), plan.runs * blocks_per_run(p, plan, partials.channels),
         plan.warps * kWarp, plan.shared_bytes, stream, p, d, Taps(p.window), plan, pass, partials);
}

// One pass that adds to the accumulators.
template <typename Real>
void run(const Problem<Real>& p, const Gradients<Real>& d, const Plan& plan, Pass pass,
         cudaStream_t stream) {
  const int chunks = ceil_div(p.fan_out, plan.chunk);
  run_slab(p, d, plan, pass, {0, p.channels, chunks, plan.runs, nullptr, nullptr}, stream);
}

// Makes reproducible gradients, or returns false if not even one channel's partial sums fit.
template <typename Real>
bool try_with_partials(const Problem<Real>& p, const Gradients<Real>& d, Plan plan,
                       Workspace<Real> workspace, cudaStream_t stream) {
  const int chunks = ceil_div(p.fan_out, plan.chunk);
  const int64_t windows =
      d.x.wanted() ? p.vmap_size * chunks * p.window.taps() * Partials<Real>::pitch(p) : 0;
  const Slabs slabs = plan_slabs(p, workspace, 1, windows, fewest_runs(p, plan));
  if (slabs.channels == 0) return false;

  plan.slab = slabs.channels;
  plan.runs = choose_runs(p, plan, slabs.most_runs);
  in_slabs(p, d, workspace, plan.slab, windows, chunks, plan.runs, stream,
           [&](const auto& partials) { run_slab(p, d, plan, Pass::kFloat, partials, stream); });
  return true;
}

}  // namespace jax_ops::hinge::tiled_backward
