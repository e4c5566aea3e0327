// Both passes for many groups of few trees, with one value in a leaf.
//
// There a window serves too few trees to repay its staging, so neighbouring windows share it.
// Lanes run along the output channels, and `x` has its channels last. A block owns 32 output
// channels and a run of strips: 8 neighbouring pixels of a row. A warp stages the patch under a
// strip's windows, and each lane walks its own tree for the 8 pixels side by side. All tables are
// [row][lane], so no access has a bank conflict, and no lane reads another's patch or gradients.
//
// The caches limit the speed. On an H100, with 8 outputs in a group, the forward pass holds the L1
// cache at 82% of its peak, and the backward pass the L2 cache at 64%.
#pragma once

#include <numeric>
#include <optional>

#include "hinge/partials.cuh"
#include "hinge/runs.cuh"

namespace jax_ops::hinge::depthwise {

constexpr int kWalks = 8;  // The pixels of a strip.
constexpr int kDepthLimit = 7;
constexpr int kForwardWarps = 8;
constexpr int kBackwardWarps = 12;
constexpr int kMinWarps = 2;
constexpr int kMaxCells = 512;       // For a larger patch, reading single features is better.
constexpr int kMaxWarpStrips = 512;  // Bounds the length of a sum, and so its rounding error.

struct Plan {
  int width, cells;  // A patch has a row of `width` cells for each row of the window.
  Divisor by_width, by_dilation;
  Radix strips_in_row;
  int first_output, outputs;  // Of one launch.
  int warps;
  int64_t strips, runs;
  size_t shared_bytes;
};

struct Strip {
  Corner corner;  // Of its first window.
  int64_t input;  // The offset of its image in `x`.
  int64_t pixel;  // The first, numbered through all images.
  int pixels;
};

// A warp's share of the work.
template <typename Real>
struct Task {
  const Problem<Real>& p;
  const Plan& plan;
  int warp, lane, output;
  bool live;  // A lane past the last output repeats that one, and must write nothing.
  int64_t vmap_index, run, first_strip, end_strip;
  Node<Real>* nodes;  // The lane's own, as the weights are.
  Real* weights;

  __device__ __forceinline__ Task(const Problem<Real>& p, const Plan& plan, unsigned block)
      : p(p), plan(plan) {
    warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0), lane = threadIdx.x % kWarp;
    const int first = take_digit(block, ceil_div(plan.outputs, kWarp)) * kWarp;
    live = lane < plan.outputs - first;
    output = plan.first_output + (live ? first + lane : plan.outputs - 1);
    run = take_digit(block, plan.runs);
    vmap_index = block;
    first_strip = plan.strips * run / plan.runs + warp;
    end_strip = plan.strips * (run + 1) / plan.runs;
    nodes = shared_memory<Node<Real>>() + lane;
    weights = reinterpret_cast<Real*>(nodes - lane + p.slots() * kWarp) + lane;
  }

  // The lane's part of what follows the trees, where each warp has so many rows.
  __device__ __forceinline__ Real* memory_of(int a_warp, int rows) const {
    return weights + (p.leaves() + a_warp * rows) * kWarp;
  }
  __device__ __forceinline__ int64_t tree(int c) const { return int64_t{output} * p.fan_in + c; }
  __device__ __forceinline__ int channel(int c) const { return output / p.fan_out * p.fan_in + c; }

  // Each node's tap becomes a cell of the first pixel's patch.
  __device__ __forceinline__ void stage_trees(int c) const {
    for (int l = warp; l < p.leaves(); l += plan.warps) {
      copy_async(weights + l * kWarp, p.weights[vmap_index] + tree(c) * p.leaves() + l);
    }
#pragma unroll 4
    for (int s = warp; s < p.slots(); s += plan.warps) {
      const Node<Real> node = p.table[vmap_index][tree(c) * p.slots() + s];
      const int row = p.window.by_width.quotient(node.tap);
      const int column = (node.tap - row * p.window.size[2]) * p.window.dilation[2];
      nodes[s * kWarp] = {node.threshold, row * plan.width + column};
    }
    await_copies();
    __syncthreads();
  }

  // Starts to copy a strip's patch of the channel whose first value is at `x`.
  __device__ __forceinline__ Strip stage_patch(int64_t index, const Real* x, Real* patch) const {
    const Window& w = p.window;
    const int first = plan.strips_in_row.take(index) * kWalks;
    const int64_t pixel = index * w.output[2] + first;
    const int y = p.output_axes[1].take(index), z = p.output_axes[0].take(index);
    const Strip strip{w.corner(z, y, first), index * w.input_plane() * p.channels, pixel,
                      min(kWalks, w.output[2] - first)};
#pragma unroll 1
    for (int tap = 0; tap < w.taps(); tap += w.size[2], patch += plan.width * kWarp) {
      const Corner by = w.shift(tap);
      const Corner at{strip.corner.z + by.z, strip.corner.y + by.y, strip.corner.x};
      const bool inside = w.within(0, at.z) && w.within(1, at.y);
      const Real* from = x + strip.input + w.flat(at) * p.channels;
#pragma unroll 5
      for (int i = 0; i < plan.width; ++i, from += p.channels) {
        copy_async(patch + i * kWarp, from, inside && w.within(2, unsigned(at.x) + i));
      }
    }
    return strip;
  }

  template <bool kFern, typename Tracker>
  __device__ __forceinline__ void walk_strip(Real* patch, unsigned (&leaf)[kWalks],
                                             Tracker (&tracker)[kWalks]) const {
    SharedPointer<Real> window[kWalks];
#pragma unroll
    for (int w = 0; w < kWalks; ++w) {
      window[w] = SharedPointer(patch + w * p.window.stride[2] * kWarp);
    }
    const auto feature = [&](int w, int cell) { return window[w][cell * kWarp]; };
    walk<kFern, kWarp, kDepthLimit>(SharedPointer(nodes), p.depth, feature, leaf, tracker);
  }
};

// The input channels of a group take turns, and each adds to the result.
template <typename Real, bool kFern>
__global__ void __launch_bounds__(kForwardWarps* kWarp, sizeof(Real) == 4 ? 3 : 1)
    forward_kernel(const __grid_constant__ Problem<Real> p, Mapped<Real> y,
                   const __grid_constant__ Plan plan) {
  const Task<Real> task(p, plan, blockIdx.x);
  Real* patch = task.memory_of(task.warp, plan.cells);
  const SharedPointer weights(task.weights);
  for (int c = 0; c < p.fan_in; ++c) {
    task.stage_trees(c);
    const Real* x = p.x[task.vmap_index] + task.channel(c);
    for (int64_t index = task.first_strip; index < task.end_strip; index += plan.warps) {
      const Strip strip = task.stage_patch(index, x, patch);
      Real* to = y[task.vmap_index] + strip.pixel * p.outputs + task.output;
      const int pixels = task.live ? strip.pixels : 0;
      Real sum[kWalks];
#pragma unroll
      for (int w = 0; w < kWalks; ++w)
        sum[w] = c > 0 && w < pixels ? to[int64_t{w} * p.outputs] : 0;
      await_copies();

      unsigned leaf[kWalks];
      Least<Real> least[kWalks];
      task.template walk_strip<kFern>(patch, leaf, least);
#pragma unroll
      for (int w = 0; w < kWalks; ++w) sum[w] += weights.at_byte(leaf[w]) * least[w].size;
#pragma unroll
      for (int w = 0; w < kWalks; ++w) {
        if (w < pixels) to[int64_t{w} * p.outputs] = sum[w];
      }
    }
    __syncthreads();
  }
}

// A block takes one input channel of each group. A warp has gradients of its own for the trees.
// The block adds to the gradients with atomics, or stores its sums and terms for partials.cuh.
template <typename Real, bool kFern>
__global__ void __launch_bounds__(kBackwardWarps* kWarp, 1)
    backward_kernel(const __grid_constant__ Problem<Real> p,
                    const __grid_constant__ Gradients<Real> d, const __grid_constant__ Plan plan,
                    Pass pass, const __grid_constant__ Partials<Real> partials) {
  unsigned block = blockIdx.x;
  const int c = take_digit(block, p.fan_in);
  const Task<Real> task(p, plan, block);
  const int rows = p.rows(), channel = task.channel(c);
  Real* sums = task.memory_of(task.warp, rows + plan.cells);
  Real* patch = sums + rows * kWarp;
  for (int row = 0; row < rows; ++row) sums[row * kWarp] = 0;
  task.stage_trees(c);

  const SharedPointer weights(task.weights), d_weights(sums),
      d_thresholds(sums + p.leaves() * kWarp);
  const Real* x = p.x[task.vmap_index] + channel;
  int64_t index = task.first_strip;
  Strip next{};
  if (index < task.end_strip) next = task.stage_patch(index, x, patch);
  while (index < task.end_strip) {
    const Strip strip = next;
    const int pixels = task.live ? strip.pixels : 0;
    const Real* from = d.cotangent[task.vmap_index] + strip.pixel * p.outputs + task.output;
    Real g[kWalks];
#pragma unroll
    for (int w = 0; w < kWalks; ++w) g[w] = w < pixels ? __ldg(from + int64_t{w} * p.outputs) : 0;
    await_copies();

    unsigned leaf[kWalks];
    Hinge<Real> hinge[kWalks];
    task.template walk_strip<kFern>(patch, leaf, hinge);
    Real to_weight[kWalks], to_margin[kWalks];
#pragma unroll
    for (int w = 0; w < kWalks; ++w) {
      const bool sound = w < pixels && hinge[w].sound();
      const Real slope = hinge[w].slope(g[w] * weights.at_byte(leaf[w]));
      to_weight[w] = sound ? g[w] * fabs(hinge[w].margin) : 0;
      to_margin[w] = sound ? slope : 0;
    }

    index += plan.warps;
    if (index < task.end_strip) next = task.stage_patch(index, x, patch);
#pragma unroll
    for (int w = 0; w < kWalks; ++w) {
      Real& a = d_weights.at_byte(leaf[w]);
      Real& b = d_thresholds.at_byte(hinge[w].slot);
      const Real new_a = a + to_weight[w], new_b = b - to_margin[w];
      a = new_a, b = new_b;
    }
    if (!d.x.wanted()) continue;

    if (partials.trees) {
      Term<Real>* to = partials.terms(p, task.vmap_index, c, plan.outputs) +
                       strip.pixel * plan.outputs + (task.output - plan.first_output);
#pragma unroll
      for (int w = 0; w < kWalks; ++w, to += plan.outputs) {
        const int row = plan.by_width.quotient(hinge[w].tap);
        const int column = plan.by_dilation.quotient(hinge[w].tap - row * plan.width);
        if (w < pixels) *to = {to_margin[w], row * p.window.size[2] + column};
      }
      continue;
    }

    int64_t at[kWalks];
#pragma unroll
    for (int w = 0; w < kWalks; ++w) {
      const int row = plan.by_width.quotient(hinge[w].tap);
      Corner corner = strip.corner;
      corner.x += unsigned(w * p.window.stride[2] + hinge[w].tap - row * plan.width);
      const int64_t offset = p.window.offset(corner, row * p.window.size[2]);
      if (offset < 0) to_margin[w] = 0;
      at[w] = strip.input + channel + offset * p.channels;
    }
    if (pass == Pass::kFloat) {
      Real* d_x = d.x.values[task.vmap_index];
#pragma unroll
      for (int w = 0; w < kWalks; ++w) {
        if (to_margin[w] != 0) atomicAdd(d_x + at[w], to_margin[w]);
      }
    } else {
#pragma unroll
      for (int w = 0; w < kWalks; ++w) add(d.x, pass, task.vmap_index, at[w], to_margin[w]);
    }
  }
  __syncthreads();

  for (int row = task.warp; row < rows && task.live; row += plan.warps) {
    Real sum = 0;
    for (int w = 0; w < plan.warps; ++w) sum += task.memory_of(w, rows + plan.cells)[row * kWarp];
    if (partials.trees) {
      partials.tree(p, task.vmap_index, task.run, channel - partials.first_channel,
                    task.output % p.fan_out)[row] = sum;
    } else {
      add_to_tree(p, d, pass, task.vmap_index, task.tree(c), row, sum);
    }
  }
}

// `copies` blocks share a run of 32 output channels.
template <typename Real>
int64_t blocks_per_run(const Problem<Real>& p, const Plan& plan, int copies) {
  return p.vmap_size * ceil_div(plan.outputs, kWarp) * copies;
}

inline int64_t fewest_runs(const Plan& plan) {
  return ceil_div(plan.strips, plan.warps * kMaxWarpStrips);
}

template <typename Kernel>
int64_t choose_runs(const Plan& plan, Kernel kernel, int64_t per_run, int64_t limit) {
  const int resident = resident_blocks(kernel, plan.warps * kWarp, plan.shared_bytes);
  return best_runs(plan.strips, fewest_runs(plan), limit, per_run, plan.warps, resident);
}

// Empty if the problem does not suit the kernel. Each warp has `own_rows` beside its patch.
template <typename Real, typename Kernel>
std::optional<Plan> make_plan(const Problem<Real>& p, Kernel kernel, int most_warps, int own_rows,
                              int copies) {
  const Window& w = p.window;
  if (p.planar || p.extra != 1 || p.depth > kDepthLimit) return std::nullopt;
  const int64_t width = int64_t{kWalks - 1} * w.stride[2] + (w.size[2] - 1) * w.dilation[2] + 1;
  if (width > kMaxCells / (w.size[0] * w.size[1])) return std::nullopt;
  Plan plan;
  plan.width = width;
  plan.cells = width * w.size[0] * w.size[1];
  plan.by_width = Divisor(width);
  plan.by_dilation = Divisor(w.dilation[2]);
  plan.first_output = 0, plan.outputs = p.outputs;
  plan.strips_in_row = Radix(ceil_div(w.output[2], kWalks));
  plan.strips = p.pixels() / w.output[2] * plan.strips_in_row.base;

  const int64_t table_bytes = (p.slots() * sizeof(Node<Real>) + p.leaves() * sizeof(Real)) * kWarp;
  const int64_t warp_bytes = (own_rows + plan.cells) * kWarp * sizeof(Real);
  const int64_t room = (shared_limit() - table_bytes) / warp_bytes;
  if (room < kMinWarps) return std::nullopt;
  plan.warps = std::min<int64_t>({room, most_warps, std::max<int64_t>(plan.strips, kMinWarps)});
  plan.shared_bytes = table_bytes + plan.warps * warp_bytes;

  const int64_t per_run = blocks_per_run(p, plan, copies);
  plan.runs = choose_runs(plan, kernel, per_run, plan.strips);
  if (plan.runs * per_run > INT_MAX) return std::nullopt;
  return plan;
}

// Launches the kernel, or returns false if the problem does not suit it.
template <typename Real>
bool try_forward(const Problem<Real>& p, Mapped<Real> y, cudaStream_t stream) {
  const auto kernel = p.fern ? forward_kernel<Real, true> : forward_kernel<Real, false>;
  const auto plan = make_plan(p, kernel, kForwardWarps, 0, 1);
  if (!plan) return false;
  launch(kernel, plan->runs * blocks_per_run(p, *plan, 1), plan->warps * kWarp, plan->shared_bytes,
         stream, p, y, *plan);
  return true;
}

template <typename Real>
auto backward_kernel_for(const Problem<Real>& p) {
  return p.fern ? backward_kernel<Real, true> : backward_kernel<Real, false>;
}

template <typename Real>
std::optional<Plan> plan_backward(const Problem<Real>& p) {
  return make_plan(p, backward_kernel_for(p), kBackwardWarps, p.rows(), p.fan_in);
}

template <typename Real>
void run_backward(const Problem<Real>& p, const Gradients<Real>& d, const Plan& plan, Pass pass,
                  cudaStream_t stream, const Partials<Real>& partials = {}) {
  launch(backward_kernel_for(p), plan.runs * blocks_per_run(p, plan, p.fan_in), plan.warps * kWarp,
         plan.shared_bytes, stream, p, d, plan, pass, partials);
}

// Makes reproducible gradients, or returns false if the problem does not suit partials.cuh.
template <typename Real>
bool try_with_partials(const Problem<Real>& p, const Gradients<Real>& d, Plan plan,
                       Workspace<Real> workspace, cudaStream_t stream) {
  if (p.fan_out > kWarp || !Taps::fit(p.window)) return false;
  // A slab is whole groups, whose outputs fill whole warps.
  const int step = std::min(kWarp / std::gcd(kWarp, p.fan_out), p.channels / p.fan_in) * p.fan_in;
  const int64_t terms = d.x.wanted() ? p.vmap_size * p.pixels() * p.fan_out : 0;
  const int64_t windows = terms * (sizeof(Term<Real>) / sizeof(Real));
  const Slabs slabs = plan_slabs(p, workspace, step, windows, fewest_runs(plan));
  if (slabs.channels == 0) return false;

  const auto outputs_of = [&](int channels) { return channels / p.fan_in * p.fan_out; };
  plan.outputs = outputs_of(slabs.channels);
  plan.runs =
      choose_runs(plan, backward_kernel_for(p), blocks_per_run(p, plan, p.fan_in), slabs.most_runs);
  in_slabs(p, d, workspace, slabs.channels, windows, 1, plan.runs, stream, [&](const auto& slab) {
    plan.first_output = outputs_of(slab.first_channel), plan.outputs = outputs_of(slab.channels);
    run_backward(p, d, plan, Pass::kFloat, stream, slab);
  });
  return true;
}

}  // namespace jax_ops::hinge::depthwise
