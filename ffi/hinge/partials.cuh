// Reproducible gradients from one pass over the walks.
//
// The sums of a block of the tiled or the depthwise backward kernel have a fixed order. Only the
// order in which blocks add them to the gradients varies. So the blocks can instead store them, and
// the kernels here add them up for each element of a gradient. The partial sums are several times
// the size of `x`, so the input channels go in slabs that fit the scratch space.
//
// With a stride of 4, adding the windows' partial sums takes as long as the pass that made them.
#pragma once

#include "common/parts.cuh"
#include "hinge/taps.h"
#include "hinge/walk.cuh"

namespace jax_ops::hinge {

// What one walk adds to the gradient of its window.
template <typename Real>
struct alignas(2 * sizeof(Real)) Term {
  Real value;
  int tap;
};

// A slab's partial sums. With planar `x`, many trees share a window, and its gradient is stored
// whole. Otherwise the slab is whole groups, and each walk stores its term.
template <typename Real>
struct Partials {
  int first_channel, channels;
  int chunks;    // How many blocks split a channel's trees between them.
  int64_t runs;  // How many split its pixels.
  Real* trees;   // (vmap, runs, channels, fan_out, rows). Null if nothing is stored.
  // (vmap, channels, chunks, taps, pitch), or as terms (vmap, fan_in, pixels, outputs).
  Real* windows;

  static JAX_OPS_INLINE int64_t pitch(const Problem<Real>& p) {
    return ceil_div(p.pixels(), kWarp) * kWarp;
  }

  __device__ __forceinline__ Real* tree(const Problem<Real>& p, int64_t vmap_index, int64_t run,
                                        int in_slab, int in_fan) const {
    const int64_t channel = (vmap_index * runs + run) * channels + in_slab;
    return trees + (channel * p.fan_out + in_fan) * p.rows();
  }

  __device__ __forceinline__ Real* columns(const Problem<Real>& p, int64_t vmap_index, int in_slab,
                                           int chunk) const {
    const int64_t channel = vmap_index * channels + in_slab;
    return windows + (channel * chunks + chunk) * p.window.taps() * pitch(p);
  }

  // Those of pixel 0, for input channel `c` of each group. A pixel has one for each of `outputs`.
  __device__ __forceinline__ Term<Real>* terms(const Problem<Real>& p, int64_t vmap_index, int c,
                                               int outputs) const {
    return reinterpret_cast<Term<Real>*>(windows) +
           (vmap_index * p.fan_in + c) * p.pixels() * outputs;
  }
};

struct Slabs {
  int channels;       // Of all but the last. 0 if not even the smallest slab fits.
  int64_t most_runs;  // For which there is room.
};

// Slabs of about equal size, in steps of so many channels. Each channel stores `windows` values
// beside its trees' sums.
template <typename Real>
Slabs plan_slabs(const Problem<Real>& p, Workspace<Real> workspace, int step, int64_t windows,
                 int64_t fewest_runs) {
  const int64_t per_run = p.vmap_size * p.fan_out * p.rows();
  const int64_t least = step * (windows + fewest_runs * per_run);
  if (least > workspace.count) return {};

  // A little room stays for more runs than the fewest.
  const int64_t most = std::max<int64_t>(workspace.count / 16 * 15 / least, 1);
  const int64_t steps = ceil_div(p.channels, step);
  const int channels = std::min<int64_t>(ceil_div(steps, ceil_div(steps, most)) * step, p.channels);
  return {channels, (workspace.count / channels - windows) / per_run};
}

namespace partials_detail {

// The indices of the vmap axis that add to index `own` of a gradient end here.
template <typename Real>
__device__ __forceinline__ int64_t vmap_end(const Problem<Real>& p, Mapped<Real> gradient,
                                            int64_t own) {
  return gradient.stride ? own + 1 : p.vmap_size;
}

// Where the parts of a slab's gradient of the thresholds, or of the weights, lie and where they go.
template <typename Real>
struct TreeSums {
  Problem<Real> p;
  Partials<Real> partials;
  Mapped<Real> gradient;
  bool thresholds;

  JAX_OPS_INLINE int rows() const { return thresholds ? p.slots() : p.weight_rows(); }

  __device__ Summands<Real, Real> operator()(int64_t index) const {
    const int row = take_digit(index, rows());
    const int in_fan = take_digit(index, p.fan_out), in_slab = take_digit(index, partials.channels);
    const int place = thresholds ? node_in_slot(p, row) : row;
    if (place < 0) return {};

    const int channel = partials.first_channel + in_slab;
    const int64_t output = channel / p.fan_in * p.fan_out + in_fan;
    const int64_t tree = output * p.fan_in + channel % p.fan_in;
    return {partials.tree(p, index, 0, in_slab, in_fan) + thresholds * p.weight_rows() + row,
            gradient[index] + tree * (thresholds ? p.nodes() : p.weight_rows()) + place};
  }
};

// The windows that cover an element of `x`.
//
// It is tap i of window (q - i * dilation) / stride, where q is its padded coordinate and the
// division must be exact. That is q / stride - i * dilation / stride: an origin and an offset.
class Covers {
 public:
  // A window's value for a tap lies at tap * tap_pitch + pixel.
  Covers(const Window& w, int64_t tap_pitch)
      : taps(w, [&](int tap) {
          const Corner by = w.shift(tap);
          const int64_t rows = int64_t{by.z / w.stride[0]} * w.output[1] + by.y / w.stride[1];
          return tap * tap_pitch - (rows * w.output[2] + by.x / w.stride[2]);
        }) {
    for (int a = 0; a < 3; ++a) {
      length_[a] = Radix(w.input[a]);
      stride_[a] = Divisor(w.stride[a]);
    }
  }

  // Splits a position in the input plane off an index.
  __device__ __forceinline__ Corner take(int64_t& index) const {
    const int x = length_[2].take(index), y = length_[1].take(index);
    return {length_[0].take(index), y, x};
  }

  __device__ __forceinline__ Taps::Place place(const Window& w, int64_t image, Corner at) const {
    const int padded[3] = {at.z + w.low[0], at.y + w.low[1], at.x + w.low[2]};
    Taps::Place place{image, Taps::bits_where(w, [&](int a, int i) {
                        const int corner = padded[a] - i * w.dilation[a];
                        const int window = stride_[a].quotient(max(corner, 0));
                        return window * w.stride[a] != corner || window >= w.output[a];
                      })};
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      place.origin = place.origin * w.output[a] + stride_[a].quotient(padded[a]);
    }
    return place;
  }

  const Taps taps;

 private:
  Radix length_[3];
  Divisor stride_[3];
};

template <typename Real>
__global__ void sum_windows(const __grid_constant__ Problem<Real> p, Partials<Real> partials,
                            const __grid_constant__ Covers sources, Mapped<Real> d_x,
                            int64_t count) {
  int64_t index = thread_index();
  if (index >= count) return;
  const Window& w = p.window;
  const Corner at = sources.take(index);
  const int64_t image = take_digit(index, p.images);
  const int in_slab = take_digit(index, partials.channels);
  const Taps::Place place = sources.place(w, image, at);

  double total = 0;
  for (int64_t v = index; v < vmap_end(p, d_x, index); ++v) {
    for (int chunk = 0; chunk < partials.chunks; ++chunk) {
      const Real* origin = partials.columns(p, v, in_slab, chunk) + place.origin;
      Real sum = 0;
      sources.taps.for_each(place, [&](int, int64_t offset, bool covers) {
        sum += covers ? __ldg(origin + offset) : 0;
      });
      total += sum;
    }
  }
  const int64_t plane = image * p.channels + partials.first_channel + in_slab;
  d_x[index][plane * w.input_plane() + w.flat(at)] = total;
}

constexpr int kTermWarps = 8;  // On neighbouring positions, whose terms then meet in the L1 cache.
constexpr int kRounds = 8;

// A warp takes one position, and one input channel each of a band of groups. In a round its lanes
// are the outputs of as many whole groups as fit.
template <typename Real>
__global__ void __launch_bounds__(kTermWarps* kWarp)
    sum_terms(const __grid_constant__ Problem<Real> p, Partials<Real> partials,
              const __grid_constant__ Covers sources, Mapped<Real> d_x, int bands, int64_t tiles) {
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0), lane = threadIdx.x % kWarp;
  const int per_round = kWarp / p.fan_out, groups = partials.channels / p.fan_in;
  const int lanes = per_round * p.fan_out, outputs = groups * p.fan_out;
  unsigned block = blockIdx.x;
  const int first_group = take_digit(block, bands) * kRounds * per_round;
  const int64_t position = int64_t{take_digit(block, tiles)} * kTermWarps + warp;
  const int c = take_digit(block, p.fan_in);
  const int64_t vmap_index = block;
  if (position >= p.images * p.window.input_plane()) return;
  int64_t image = position;
  const Corner at = sources.take(image);
  const Taps::Place place = sources.place(p.window, image, at);

  const int first_output = first_group * p.fan_out + lane;
  const int remaining = lane < lanes ? outputs - first_output : 0;
  double sums[kRounds] = {};
  for (int64_t v = vmap_index; v < vmap_end(p, d_x, vmap_index); ++v) {
    const Term<Real>* first = partials.terms(p, v, c, outputs) + first_output;
    Real part[kRounds] = {};
#pragma unroll 1
    for (int tap = 0; tap < sources.taps.count(); ++tap) {
      if (!sources.taps[tap].inside(place)) continue;
      const Term<Real>* from = first + (place.origin + sources.taps[tap].offset) * outputs;
      Term<Real> terms[kRounds];
#pragma unroll
      for (int r = 0; r < kRounds; ++r) {
        terms[r] = r * lanes < remaining ? from[r * lanes] : Term<Real>{};
      }
#pragma unroll
      for (int r = 0; r < kRounds; ++r) part[r] += terms[r].tap == tap ? terms[r].value : 0;
    }
#pragma unroll
    for (int r = 0; r < kRounds; ++r) sums[r] += part[r];
  }

  const int64_t group = first_group + lane / p.fan_out;
  Real* to =
      d_x[vmap_index] + position * p.channels + partials.first_channel + group * p.fan_in + c;
  const bool leads = lane % p.fan_out == 0;
#pragma unroll
  for (int r = 0; r < kRounds; ++r) {
    const Real own = sums[r];
    Real total = own;
#pragma unroll 1
    for (int i = 1; i < p.fan_out; ++i) total += __shfl_down_sync(kAllLanes, own, i);
    if (leads && r * lanes < remaining) to[int64_t{r} * per_round * p.fan_in] = total;
  }
}

}  // namespace partials_detail

// Writes the slab's part of each wanted gradient.
template <typename Real>
void sum_partials(const Problem<Real>& p, const Gradients<Real>& d, const Partials<Real>& partials,
                  cudaStream_t stream) {
  using namespace partials_detail;
  const auto planes = [&](const Accumulator<Real>& gradient) {
    return (gradient.values.stride ? p.vmap_size : 1) * partials.channels;
  };
  for (const bool thresholds : {false, true}) {
    const Accumulator<Real>& gradient = thresholds ? d.thresholds : d.weights;
    if (!gradient.wanted()) continue;
    const TreeSums<Real> layout{p, partials, gradient.values, thresholds};
    // A gradient that the vmap axis shares has the runs of all its indices as parts.
    const int64_t parts = (gradient.values.stride ? 1 : p.vmap_size) * partials.runs;
    sum_parts<double>(layout, planes(gradient) * p.fan_out * layout.rows(), parts,
                      int64_t{partials.channels} * p.fan_out * p.rows(), stream);
  }
  if (!d.x.wanted()) return;

  const Window& w = p.window;
  const int64_t positions = p.images * w.input_plane();
  if (p.planar) {
    const int64_t count = planes(d.x) * positions;
    launch_over(sum_windows<Real>, count, stream, p, partials, Covers(w, Partials<Real>::pitch(p)),
                d.x.values, count);
  } else {
    const int groups = partials.channels / p.fan_in;
    const int bands = ceil_div(groups, kWarp / p.fan_out * kRounds);
    const int64_t tiles = ceil_div(positions, kTermWarps);
    launch(sum_terms<Real>, planes(d.x) / groups * tiles * bands, kTermWarps * kWarp, 0, stream, p,
           partials, Covers(w, 0), d.x.values, bands, tiles);
  }
}

// Calls run(partials) for each slab, which must store them, and writes the gradients.
template <typename Real, typename Run>
void in_slabs(const Problem<Real>& p, const Gradients<Real>& d, Workspace<Real> workspace, int slab,
              int64_t windows, int chunks, int64_t runs, cudaStream_t stream, Run run) {
  for (int64_t first = 0; first < p.channels; first += slab) {
    const int channels = std::min<int64_t>(slab, p.channels - first);
    const Partials<Real> partials{
        static_cast<int>(first), channels, chunks, runs, workspace.data + channels * windows,
        workspace.data};
    run(partials);
    sum_partials(p, d, partials, stream);
  }
}

}  // namespace jax_ops::hinge
