// The backward pass for trees that are too large for each warp to have gradients of its own: deep
// ones, and those with a few values in a leaf.
//
// A block owns one input channel, a few of its trees, and a run of pixels. All its warps add to one
// copy of the trees' gradients, with atomics in shared memory. A thread keeps one pixel's window
// and that window's gradient in a column of its own, and takes the trees in turn. Neighbouring
// lanes start at different trees, because most pixels of a tree reach the same few leaves.
// A reproducible sum takes the two passes of accumulator.cuh, and each also adds on chip first.
//
// At depth 12 the nodes fill shared memory, so two trees are walked side by side in place of four.
#pragma once

#include <optional>

#include "common/accumulator.cuh"
#include "hinge/columns.cuh"
#include "hinge/walk.cuh"

namespace jax_ops::hinge::atomic_backward {

constexpr int kMaxWarps = 16;
constexpr int kMinWarps = 8;
constexpr int kWide = 4, kNarrow = 2;  // Walks side by side. A block has at least as many trees.
constexpr int kEarlyValues = 4;        // Of a leaf. Their cotangents load during the walks.
// For larger leaves, the direct kernel's runs of values are better. That comes sooner for
// reproducible sums, in which each value takes two passes of atomics here.
constexpr int kMaxExtra = 16, kMaxReproducibleExtra = 4;
constexpr int kMaxRun = 8192;  // Pixels. It bounds the length of a sum, and so its rounding error.

struct Plan {
  int chunk;  // The trees of a block: a power of two.
  int warps;
  int64_t runs;  // How many blocks split the pixels between them.
  int64_t blocks;
  size_t shared_bytes;
};

// The tables are [row][tree], so that lanes on different trees use different banks.
template <typename Real, int kWalks, bool kReproducible>
__global__ void __launch_bounds__(kMaxWarps* kWarp)
    kernel(const __grid_constant__ Problem<Real> p, const __grid_constant__ Gradients<Real> d,
           const __grid_constant__ Taps window_taps, Plan plan, Pass pass) {
  const int chunk = plan.chunk, slots = p.slots(), values = p.leaves() * p.extra;
  const int threads = blockDim.x, taps = p.window.taps();
  unsigned block = blockIdx.x;
  const int channel = take_digit(block, p.channels);
  const int first_in_fan = take_digit(block, ceil_div(p.fan_out, chunk)) * chunk;
  const int64_t run = take_digit(block, plan.runs);
  const int64_t vmap_index = block;
  const int first_output = channel / p.fan_in * p.fan_out + first_in_fan;
  const int trees = min(chunk, p.fan_out - first_in_fan);

  auto* nodes = shared_memory<Node<Real>>();
  auto* exact_sums = reinterpret_cast<int64_t*>(nodes + slots * chunk);
  Real* weights = reinterpret_cast<Real*>(exact_sums + (kReproducible ? p.rows() * chunk : 0));
  Real* sums = weights + values * chunk;  // Of reproducible ones, the peaks.
  Real* features = sums + p.rows() * chunk + threadIdx.x;
  Real* d_features = features + taps * threads;
  const Columns<Real> columns(window_taps, d_features - threadIdx.x + taps * threads, threads);

  // A thread moves some rows of one tree. A spare tree has NaN thresholds, and makes no gradient.
  const int own = threadIdx.x & (chunk - 1);
  const int first_row = threadIdx.x / chunk, rows_apart = threads / chunk;
  const int64_t tree = int64_t{first_output + own} * p.fan_in + channel % p.fan_in;
  for (int s = first_row; s < slots; s += rows_apart) {
    if (own < trees) {
      copy_async(nodes + s * chunk + own, p.table[vmap_index] + tree * slots + s);
    } else {
      nodes[s * chunk + own] = {kNan<Real>, 0};
    }
  }
  for (int v = first_row; v < values; v += rows_apart) {
    copy_async(weights + v * chunk + own, p.weights[vmap_index] + tree * values + v, own < trees);
  }
  // Calls visit(gradient, index there, cell of the sums) for each of those rows that is wanted.
  const auto for_own_sums = [&](auto visit) {
    if (own >= trees) return;
    for (int v = first_row; v < values && d.weights.wanted(); v += rows_apart) {
      visit(d.weights, tree * values + v, v * chunk + own);
    }
    for (int s = first_row; s < slots && d.thresholds.wanted(); s += rows_apart) {
      const int node = node_in_slot(p, s);
      if (node >= 0) visit(d.thresholds, tree * p.nodes() + node, (values + s) * chunk + own);
    }
  };
  const bool exact = kReproducible && pass == Pass::kFixed;
  for_own_sums([&](const Accumulator<Real>& gradient, int64_t index, int cell) {
    if (exact) {
      copy_async(sums + cell, gradient.values[vmap_index] + index);
      exact_sums[cell] = 0;
    } else {
      sums[cell] = 0;
    }
  });
  const auto add_on_chip = [&](const Accumulator<Real>& gradient, int cell, Real term) {
    if (!gradient.wanted()) return;
    if (exact) {
      add_exactly<true>(sums[cell], exact_sums + cell, gradient.fraction_bits, term);
    } else if (kReproducible) {
      raise_peak(sums + cell, term);
    } else {
      atomicAdd(sums + cell, term);
    }
  };
  for (int tap = 0; tap < taps; ++tap) d_features[tap * threads] = 0;
  await_copies();
  __syncthreads();

  const int64_t tiles = ceil_div(p.pixels(), kWarp), tree_pitch = output_pitch(p) * p.extra;
  const int64_t end = min(tiles * (run + 1) / plan.runs * kWarp, p.pixels());
  for (int64_t i = tiles * run / plan.runs * kWarp + threadIdx.x; i < end; i += threads) {
    const Pixel pixel = locate(p, i);
    Taps::Place place = Taps::place(p.window, pixel.corner);
    place.origin += pixel.input + channel * p.window.input_plane();
    columns.fill(features, p.x[vmap_index], place);
    await_copies();
    const Real* cotangents =
        d.cotangent[vmap_index] + pixel.output * p.extra + first_output * tree_pitch;

    for (int step = 0; step < chunk; step += kWalks) {
      Real g[kWalks][kEarlyValues];
#pragma unroll
      for (int w = 0; w < kWalks; ++w) {
        const int t = own ^ (step + w);
#pragma unroll
        for (int e = 0; e < kEarlyValues; ++e) {
          g[w][e] = e < p.extra && t < trees ? __ldg(cotangents + t * tree_pitch + e) : 0;
        }
      }

      int leaf[kWalks] = {};
      Hinge<Real> hinge[kWalks] = {};
      const auto descend = [&](int level) {
#pragma unroll
        for (int w = 0; w < kWalks; ++w) {
          const int slot = p.fern ? level : (1 << level) + leaf[w];
          const int cell = slot * chunk + (own ^ (step + w));
          const Node<Real> node = nodes[cell];
          const Real margin = features[node.tap * threads] - node.threshold;
          hinge[w].visit(level == 0, margin, cell, node.tap);
          leaf[w] |= (margin > 0) << level;
        }
      };
      descend(0);
#pragma unroll 1
      for (int level = 1; level < p.depth; ++level) descend(level);

#pragma unroll
      for (int w = 0; w < kWalks; ++w) {
        if (!hinge[w].sound()) continue;
        const int t = own ^ (step + w);
        Real to_size = 0;
        const auto pass_back = [&](int e, Real cotangent) {
          const int cell = (leaf[w] * p.extra + e) * chunk + t;
          to_size += cotangent * weights[cell];
          add_on_chip(d.weights, cell, cotangent * fabs(hinge[w].margin));
        };
#pragma unroll
        for (int e = 0; e < kEarlyValues; ++e) {
          if (e >= p.extra) break;
          pass_back(e, g[w][e]);
        }
#pragma unroll 1
        for (int first = kEarlyValues; first < p.extra; first += kEarlyValues) {
          Real later[kEarlyValues];
#pragma unroll
          for (int e = 0; e < kEarlyValues; ++e) {
            later[e] = first + e < p.extra ? __ldg(cotangents + t * tree_pitch + first + e) : 0;
          }
#pragma unroll
          for (int e = 0; e < kEarlyValues; ++e) {
            if (first + e < p.extra) pass_back(first + e, later[e]);
          }
        }
        const Real to_margin = hinge[w].slope(to_size);
        add_on_chip(d.thresholds, values * chunk + hinge[w].slot, -to_margin);
        d_features[hinge[w].tap * threads] += to_margin;
      }
    }

    if (d.x.wanted()) {
      columns.drain(d_features, d.x, kReproducible ? pass : Pass::kFloat, vmap_index, place);
    }
  }
  __syncthreads();

  for_own_sums([&](const Accumulator<Real>& gradient, int64_t index, int cell) {
    if (exact) {
      int64_t* whole = gradient.sums + vmap_index * gradient.values.stride + index;
      add_part(sums[cell], whole, exact_sums[cell]);
    } else {
      add(gradient, kReproducible ? Pass::kPeak : Pass::kFloat, vmap_index, index, sums[cell]);
    }
  });
}

// Empty if the problem does not suit the kernel.
template <typename Real>
std::optional<Plan> make_plan(const Problem<Real>& p, bool reproducible) {
  if (p.extra > (reproducible ? kMaxReproducibleExtra : kMaxExtra)) return std::nullopt;
  if (p.fan_out < kWide || !Taps::fit(p.window)) return std::nullopt;
  // With fewer pixels than leaves, moving the trees would cost more than the walks.
  if (p.pixels() < p.leaves()) return std::nullopt;
  const int64_t values = int64_t{p.leaves()} * p.extra;
  const int64_t sum_bytes = sizeof(Real) + (reproducible ? sizeof(int64_t) : 0);
  const int64_t tree_bytes =
      p.slots() * sizeof(Node<Real>) + values * sizeof(Real) + (values + p.slots()) * sum_bytes;
  const int64_t warp_bytes = 2 * p.window.taps() * kWarp * sizeof(Real);
  const auto table_bytes = [&](int chunk) {
    return chunk * tree_bytes + Columns<Real>::shared_bytes(p.window);
  };
  const auto room = [&](int chunk) { return (shared_limit() - table_bytes(chunk)) / warp_bytes; };

  // The widest chunk that fits, and of which at most a quarter is spare. A narrow one is the last
  // resort.
  Plan plan;
  for (plan.chunk = kWarp; plan.chunk > kNarrow; plan.chunk /= 2) {
    const int64_t padded = ceil_div(p.fan_out, plan.chunk) * plan.chunk;
    const bool full = plan.chunk == kWide || 3 * padded <= int64_t{4} * p.fan_out;
    if (room(plan.chunk) >= kMinWarps && full) break;
  }
  if (room(plan.chunk) < kMinWarps) return std::nullopt;
  plan.warps = std::min<int64_t>(room(plan.chunk), kMaxWarps);
  plan.shared_bytes = table_bytes(plan.chunk) + plan.warps * warp_bytes;

  // Runs are shorter where that gives every multiprocessor a block.
  const int64_t per_run = p.vmap_size * p.channels * ceil_div(p.fan_out, plan.chunk);
  const int64_t most = ceil_div(p.pixels(), std::max(p.leaves(), plan.warps * kWarp));
  plan.runs = std::max(ceil_div(p.pixels(), kMaxRun), std::min(multiprocessors() / per_run, most));
  plan.blocks = plan.runs * per_run;
  if (plan.blocks > INT_MAX) return std::nullopt;
  return plan;
}

template <typename Real>
void run(const Problem<Real>& p, const Gradients<Real>& d, const Plan& plan, Pass pass,
         cudaStream_t stream) {
  const bool wide = plan.chunk >= kWide;
  const auto fast = wide ? kernel<Real, kWide, false> : kernel<Real, kNarrow, false>;
  const auto reproducible = wide ? kernel<Real, kWide, true> : kernel<Real, kNarrow, true>;
  launch(pass == Pass::kFloat ? fast : reproducible, plan.blocks, plan.warps * kWarp,
         plan.shared_bytes, stream, p, d, Taps(p.window), plan, pass);
}

}  // namespace jax_ops::hinge::atomic_backward
