// Both passes for weighted sums of a forest's trees, whose separate results never reach memory.
//
// A block owns 32 pixels and a part of the trees. It stages the pixels' features as [tap][pixel]
// where that pays, and reads nodes through the caches. In each round a warp walks 4 trees side by
// side, a lane for each pixel. All blocks go through their trees in the same order, so the leaves
// in use stay in the L2 cache.
//
// A large forest does not fit on chip. In the benchmark's hinge/forest-mean on an H100, the forward
// pass mostly waits for loads, and the backward pass holds the L2 cache at 78% of its peak.
// Atomics on one address are not the cause: summing a warp's terms for each leaf first gains 6%.
#pragma once

#include "hinge/leaves.cuh"

namespace jax_ops::hinge::mixed {

constexpr int kWalks = 4;
constexpr int kForwardWarps = kMostTreesInRound / kWalks;
template <typename Real>
constexpr int kBackwardWarps = 128 / sizeof(Real);  // Their leaves fit in 64 KB.
constexpr int kArrivalPitch = kWarp + 1;

struct Plan {
  int parts;
  bool staged;
  int64_t blocks;
  size_t shared_bytes;
};

// `own_bytes` is the shared memory that the kernel needs beside the features.
template <typename Real>
Plan make_plan(const MixedForest<Real>& p, int parts, size_t own_bytes) {
  const size_t with_features = own_bytes + size_t{kWarp} * p.channels * sizeof(Real);
  const bool worth_staging = p.channels <= ceil_div(p.outputs, parts) * p.depth;
  const bool staged = worth_staging && with_features <= static_cast<size_t>(shared_limit());
  return {parts, staged, p.vmap_size * parts * ceil_div(p.pixels, kWarp),
          staged ? with_features : own_bytes};
}

// A block's share of the work.
template <typename Real>
struct Tile {
  int64_t vmap_index, first_pixel, first_tree, end_tree;
  int part, pixels;
  // The lane's own features, and their staged copy or null. A lane past the last pixel repeats it.
  const Real* features;
  Real* staged;

  __device__ __forceinline__ Tile(const MixedForest<Real>& p, const Plan& plan, Real* staging) {
    const int lane = threadIdx.x % kWarp;
    unsigned block = blockIdx.x;
    first_pixel = int64_t{take_digit(block, ceil_div(p.pixels, kWarp))} * kWarp;
    part = take_digit(block, plan.parts);
    vmap_index = block;
    first_tree = int64_t{p.outputs} * part / plan.parts;
    end_tree = int64_t{p.outputs} * (part + 1) / plan.parts;
    pixels = min(int64_t{kWarp}, p.pixels - first_pixel);
    features = p.x[vmap_index] + first_pixel + min(lane, pixels - 1);
    staged = plan.staged ? staging + lane : nullptr;
    if (!plan.staged) return;
    for (int tap = threadIdx.x / kWarp; tap < p.channels; tap += blockDim.x / kWarp) {
      copy_async(staged + tap * kWarp, features + tap * p.pixels);
    }
    await_copies();
    __syncthreads();
  }

  // Walks the trees `tree + w * apart`. Those past the end repeat the last one.
  template <typename Tracker>
  __device__ __forceinline__ void walk(const MixedForest<Real>& p, int64_t tree, int apart,
                                       int (&leaf)[kWalks], Tracker (&tracker)[kWalks]) const {
    const Node<Real>* nodes = p.table[vmap_index] + tree * p.slots();
    unsigned start[kWalks];
#pragma unroll
    for (int w = 0; w < kWalks; ++w) {
      start[w] = min(int64_t{w} * apart, end_tree - 1 - tree) * p.slots();
      leaf[w] = 0, tracker[w] = {};
    }
    const auto descend = [&](auto feature) {
#pragma unroll 1
      for (int level = 0; level < p.depth; ++level) {
        int slot[kWalks];
        Node<Real> node[kWalks];
        Real value[kWalks];
#pragma unroll
        for (int w = 0; w < kWalks; ++w) {
          slot[w] = p.fern ? level : (1 << level) + leaf[w];
          node[w] = nodes[start[w] + slot[w]];
        }
#pragma unroll
        for (int w = 0; w < kWalks; ++w) value[w] = feature(node[w].tap);
#pragma unroll
        for (int w = 0; w < kWalks; ++w) {
          const Real margin = value[w] - node[w].threshold;
          tracker[w].visit(level == 0, margin, slot[w], node[w].tap);
          leaf[w] |= (margin > 0) << level;
        }
      }
    };
    if (staged) {
      descend([column = SharedPointer(staged)](int tap) { return column[tap * kWarp]; });
    } else {
      descend([&](int tap) { return __ldg(features + tap * p.pixels); });
    }
  }
};

// After each round's walks, a thread takes one value of the result at a time and adds that round's
// trees to it, in a fixed order. Where the values are few, `split` neighbouring lanes share one.
template <typename Real>
__global__ void __launch_bounds__(kForwardWarps* kWarp)
    forward_kernel(const __grid_constant__ MixedForest<Real> p, Mapped<Real> y, Plan plan,
                   int split) {
  constexpr int kRound = kForwardWarps * kWalks, kBatch = 32 / sizeof(Real);
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  Real* sizes = shared_memory<Real>();
  int* leaves = reinterpret_cast<int*>(sizes + kRound * kArrivalPitch);
  const Tile<Real> tile(p, plan, reinterpret_cast<Real*>(leaves + kRound * kArrivalPitch));
  const int per_pixel = p.mixes * p.extra;
  const int64_t count = int64_t{tile.pixels} * per_pixel;
  Real* results = y[tile.vmap_index] + (tile.part * p.pixels + tile.first_pixel) * per_pixel;

  for (int64_t first = tile.first_tree; first < tile.end_tree; first += kRound) {
    const int trees = min(int64_t{kRound}, tile.end_tree - first);
    if (warp < trees) {
      int leaf[kWalks];
      Least<Real> least[kWalks];
      tile.walk(p, first + warp, kForwardWarps, leaf, least);
#pragma unroll
      for (int w = 0; w < kWalks; ++w) {
        const int t = warp + w * kForwardWarps;
        sizes[t * kArrivalPitch + lane] = least[w].size;
        leaves[t * kArrivalPitch + lane] = (t << p.depth) + leaf[w];
      }
    }
    __syncthreads();

    for (int64_t start = 0; start < count; start += blockDim.x / split) {
      const int64_t index = start + threadIdx.x / split;
      Real sum = 0;
      if (index < count) {
        const int pixel = index / per_pixel, in_pixel = index - int64_t{pixel} * per_pixel;
        const Real* mix = p.mix[tile.vmap_index] + first * p.mixes + in_pixel / p.extra;
        const Real* weights =
            p.weights[tile.vmap_index] + (first << p.depth) * p.extra + in_pixel % p.extra;
        // The loop has no exit inside a batch, so that all of a batch's loads are on their way.
#pragma unroll 1
        for (int t = lane & (split - 1); t < trees; t += kBatch * split) {
          Real weight[kBatch], share[kBatch], size[kBatch];
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            const int tree = min(t + i * split, trees - 1);
            weight[i] = __ldg(weights + int64_t{leaves[tree * kArrivalPitch + pixel]} * p.extra);
            share[i] = __ldg(mix + int64_t{tree} * p.mixes);
            size[i] = sizes[tree * kArrivalPitch + pixel];
          }
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            const Real term = weight[i] * size[i] * share[i];
            sum += t + i * split < trees ? term : 0;
          }
        }
      }
      for (int apart = 1; apart < split; apart *= 2) sum += __shfl_xor_sync(kAllLanes, sum, apart);
      if (index < count && (lane & (split - 1)) == 0) {
        results[index] = first == tile.first_tree ? sum : results[index] + sum;
      }
    }
    __syncthreads();
  }
}

// The gradients of one tree on a warp's pixels.
template <typename Real>
__device__ __forceinline__ void pass_back(const MixedForest<Real>& p, const MixedGradients<Real>& d,
                                          Pass pass, const Tile<Real>& tile, int64_t tree, int leaf,
                                          const Hinge<Real>& hinge, Spans spans,
                                          LeafBuffer<Real> buffer) {
  const int lane = threadIdx.x % kWarp;
  const int64_t vmap_index = tile.vmap_index, mix_pitch = p.extra * p.pixels;
  const bool sound = lane < tile.pixels && hinge.sound();
  const Real size = fabs(hinge.margin);
  const Real* shares = p.mix[vmap_index] + tree * p.mixes;

  Real to_size = 0;
  for (int64_t first = 0; first < p.extra; first += spans.length) {
    const LeafValues values(min(int64_t{spans.length}, p.extra - first));
    const int64_t start = (tree << p.depth) * p.extra + first;
    buffer.fill(values, p.weights[vmap_index] + start, leaf, p.extra);
    await_copies();
    __syncwarp();

    const Real* cotangents =
        d.cotangent[vmap_index] + first * p.pixels + tile.first_pixel + min(lane, tile.pixels - 1);
    for (int m = 0; m < p.mixes && d.mix.wanted(); ++m) {
      const Real* g = cotangents + m * mix_pitch;
      Real to_share = 0;
      for (int v = 0; v < values.span; ++v, g += p.pixels)
        to_share += __ldg(g) * (buffer[v] * size);
      if (!sound) to_share = 0;
      for (int apart = 1; apart < kWarp; apart *= 2) {
        to_share += __shfl_xor_sync(kAllLanes, to_share, apart);
      }
      if (lane == 0) add(d.mix, pass, vmap_index, tree * p.mixes + m, to_share);
    }

    const Real first_share = __ldg(shares);
#pragma unroll 1
    for (int v = 0; v < values.span; ++v, cotangents += p.pixels) {
      Real to_value = __ldg(cotangents) * first_share;
      for (int m = 1; m < p.mixes; ++m)
        to_value += __ldg(cotangents + m * mix_pitch) * __ldg(shares + m);
      to_size += to_value * buffer[v];
      buffer[v] = sound ? to_value * size : 0;
    }
    buffer.drain(values, d.weights, pass, vmap_index, start, leaf, p.extra);
  }

  if (!sound) return;
  const Real to_margin = hinge.slope(to_size);
  if (d.thresholds.wanted()) {
    add(d.thresholds, pass, vmap_index, tree * p.nodes() + node_in_slot(p, hinge.slot), -to_margin);
  }
  if (d.x.wanted()) {
    add(d.x, pass, vmap_index, hinge.tap * p.pixels + tile.first_pixel + lane, to_margin);
  }
}

template <typename Real>
__global__ void __launch_bounds__(kBackwardWarps<Real>* kWarp, 1)
    backward_kernel(const __grid_constant__ MixedForest<Real> p,
                    const __grid_constant__ MixedGradients<Real> d, Plan plan, Spans spans,
                    Pass pass) {
  constexpr int kWarps = kBackwardWarps<Real>, kRound = kWarps * kWalks;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0),
            warp_values = kWarp * spans.pitch();
  const LeafBuffer<Real> buffer(shared_memory<Real>() + warp * warp_values, spans);
  const Tile<Real> tile(p, plan, shared_memory<Real>() + kWarps * warp_values);

  for (int64_t first = tile.first_tree + warp; first < tile.end_tree; first += kRound) {
    int leaf[kWalks];
    Hinge<Real> hinge[kWalks];
    tile.walk(p, first, kWarps, leaf, hinge);
    // The walks take turns in place 0, which keeps them in registers with one copy of the code.
#pragma unroll 1
    for (int64_t tree = first; tree < min(first + kRound, tile.end_tree); tree += kWarps) {
      pass_back(p, d, pass, tile, tree, leaf[0], hinge[0], spans, buffer);
#pragma unroll
      for (int w = 1; w < kWalks; ++w) leaf[w - 1] = leaf[w], hinge[w - 1] = hinge[w];
    }
  }
}

template <typename Real>
void run_forward(const MixedForest<Real>& p, Mapped<Real> y, int parts, cudaStream_t stream) {
  const size_t arrivals = kForwardWarps * kWalks * kArrivalPitch;
  const Plan plan = make_plan(p, parts, arrivals * (sizeof(Real) + sizeof(int)));
  const int split = std::max<int64_t>(kForwardWarps >> ceil_log2(p.mixes * p.extra), 1);
  launch(forward_kernel<Real>, plan.blocks, kForwardWarps * kWarp, plan.shared_bytes, stream, p, y,
         plan, split);
}

template <typename Real>
void run_backward(const MixedForest<Real>& p, const MixedGradients<Real>& d, Pass pass,
                  cudaStream_t stream) {
  // With few pixels, several blocks share them, so that every multiprocessor has work.
  const int64_t wanted = 2 * multiprocessors() / (p.vmap_size * ceil_div(p.pixels, kWarp));
  const int parts = std::clamp<int64_t>(wanted, 1, ceil_div(p.outputs, kBackwardWarps<Real>));
  const int threads = kBackwardWarps<Real> * kWarp;
  const Spans spans(p.extra);
  const Plan plan = make_plan(p, parts, threads * spans.pitch() * sizeof(Real));
  launch(backward_kernel<Real>, plan.blocks, threads, plan.shared_bytes, stream, p, d, plan, spans,
         pass);
}

}  // namespace jax_ops::hinge::mixed
