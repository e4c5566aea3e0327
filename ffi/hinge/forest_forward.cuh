// The forward pass for many trees on the same features, of any depth and with leaves of any size.
//
// A block stages the features of 32 pixels as [tap][pixel], and reads nodes through the caches. A
// warp walks 8 trees side by side, a lane for each pixel. With channels last, the 8 leaves of a
// pixel are one run of the result, so the lanes then spread over these runs to copy them.
#pragma once

#include "hinge/walk.cuh"

namespace jax_ops::hinge::forest_forward {

constexpr int kWalks = 8;
constexpr int kMaxWarps = 32;
constexpr int kMaxExtra = INT_MAX / (kWalks * kWarp);

template <typename Real>
struct alignas(2 * sizeof(Real)) Arrival {
  Real size;
  int leaf;  // Numbered through the warp's trees. -1 for a spare tree or pixel.
};

template <typename Real>
__global__ void __launch_bounds__(kMaxWarps* kWarp)
    kernel(const __grid_constant__ Problem<Real> p, Mapped<Real> y, Divisor by_extra) {
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, warps = blockDim.x / kWarp;
  unsigned block = blockIdx.x;
  const int64_t first_pixel = int64_t{take_digit(block, ceil_div(p.pixels(), kWarp))} * kWarp;
  const int64_t part = take_digit(block, ceil_div(p.outputs, warps * kWalks));
  const int64_t vmap_index = block, first_tree = (part * warps + warp) * kWalks;

  auto* arrivals = shared_memory<Arrival<Real>>() + warp * kWalks * kWarp;
  Real* features = reinterpret_cast<Real*>(shared_memory<Arrival<Real>>() + blockDim.x * kWalks);
  const Pixel pixel = locate(p, first_pixel + lane);
  for (int tap = warp; tap < p.window.taps(); tap += warps) {
    const int64_t offset = p.window.offset(pixel.corner, tap);
    copy_async(features + tap * kWarp + lane, p.x[vmap_index] + pixel.input + offset, offset >= 0);
  }
  await_copies();
  __syncthreads();
  if (first_tree >= p.outputs) return;

  const int trees = min(int64_t{kWalks}, p.outputs - first_tree);
  const Node<Real>* nodes = p.table[vmap_index] + first_tree * p.slots();
  int leaf[kWalks] = {};
  Least<Real> least[kWalks];
  for (int level = 0; level < p.depth; ++level) {
    Node<Real> node[kWalks];
#pragma unroll
    for (int w = 0; w < kWalks; ++w) {
      node[w] = nodes[min(w, trees - 1) * p.slots() + (p.fern ? level : (1 << level) + leaf[w])];
    }
#pragma unroll
    for (int w = 0; w < kWalks; ++w) {
      const Real margin = features[node[w].tap * kWarp + lane] - node[w].threshold;
      least[w].visit(level == 0, margin, 0, 0);
      leaf[w] |= (margin > 0) << level;
    }
  }
#pragma unroll
  for (int w = 0; w < kWalks; ++w) {
    const bool live = pixel.live && w < trees;
    arrivals[lane * kWalks + w] = {least[w].size, live ? w * p.leaves() + leaf[w] : -1};
  }
  __syncwarp();

  const Real* weights = p.weights[vmap_index] + first_tree * p.leaves() * p.extra;
  Real* results = y[vmap_index] + (first_pixel * p.outputs + first_tree) * p.extra;
  const int64_t gap = int64_t{p.outputs - kWalks} * p.extra;  // From one run to the next.
  for (int first = lane; first < kWalks * kWarp * p.extra; first += kWalks * kWarp) {
    Real value[kWalks];
    int walk[kWalks];
#pragma unroll
    for (int r = 0; r < kWalks; ++r) {
      const int i = first + r * kWarp;
      walk[r] = by_extra.quotient(i);
      const Arrival<Real> at = arrivals[walk[r]];
      const int64_t source = int64_t{max(at.leaf, 0)} * p.extra + (i - walk[r] * p.extra);
      value[r] = __ldg(weights + source) * at.size;
      if (at.leaf < 0) walk[r] = -1;
    }
#pragma unroll
    for (int r = 0; r < kWalks; ++r) {
      if (walk[r] >= 0) __stcs(results + first + r * kWarp + walk[r] / kWalks * gap, value[r]);
    }
  }
}

// Launches the kernel, or returns false if the problem does not suit it.
template <typename Real>
bool try_launch(const Problem<Real>& p, Mapped<Real> y, cudaStream_t stream) {
  const int64_t taps = p.window.taps();
  const bool worth_staging = taps <= int64_t{p.outputs} * p.depth;
  if (p.channels != 1 || !p.channels_last || p.extra > kMaxExtra || !worth_staging) return false;
  const int64_t feature_bytes = taps * kWarp * sizeof(Real);
  const int64_t warp_bytes = kWalks * kWarp * sizeof(Arrival<Real>);
  const int64_t most = std::min<int64_t>((shared_limit() - feature_bytes) / warp_bytes, kMaxWarps);
  if (most < kMaxWarps / 4) return false;

  const int64_t needed = ceil_div(p.outputs, kWalks);
  const int warps = ceil_div(needed, ceil_div(needed, most));
  const int64_t blocks = p.vmap_size * ceil_div(p.pixels(), kWarp) * ceil_div(needed, warps);
  if (blocks > INT_MAX) return false;
  launch(kernel<Real>, blocks, warps * kWarp, feature_bytes + warps * warp_bytes, stream, p, y,
         Divisor(p.extra));
  return true;
}

}  // namespace jax_ops::hinge::forest_forward
