// How the kernels share out the work, and what they know of a row of the batch.
//
// The batch's rows, laid end to end, are cut into equal *bands* of steps, about as many as keep the
// card full. A thread takes some channels through one band, so it reads its taps once and makes one
// partial sum for each. A last kernel adds up the bands in a fixed order.
#pragma once

#include "causal_conv/causal_conv.h"
#include "common/parts.cuh"
#include "common/shared.cuh"
#include "jax_ops/launch.cuh"

namespace jax_ops::causal {

struct Bands {
  int64_t count, length;
  int columns;  // The blocks that lie side by side along the channels.
};

// A band reads the steps on either side of it too, so it should be several windows long.
constexpr int kMinWindowsInBand = 4;

// `space` is the scratch values that a band needs for each channel.
template <typename T>
Bands cut_into_bands(const Problem<T>& p, int block_channels, int64_t blocks, int64_t space) {
  const int64_t columns = ceil_div(p.channels, block_channels), steps = p.batch * p.steps;
  int64_t count = std::max<int64_t>(blocks / (columns * p.vmap_size), 1);
  if (space) count = std::min(count, p.scratch_size / (p.vmap_size * p.channels * space));
  require(count > 0, "the scratch buffer is too small");
  const int64_t shortest = std::min<int64_t>(p.steps, int64_t{kMinWindowsInBand} * p.taps);
  const int64_t length = std::max(ceil_div(steps, count), shortest);
  return {ceil_div(steps, length), length, static_cast<int>(columns)};
}

// Whether every step of every array is aligned to `values` channels.
template <typename T>
bool is_packed(const Problem<T>& p, int values) {
  return p.channels % values == 0 && aligned_to(16, p.kernel, p.bias) &&
         aligned_to(values * sizeof(T), p.x, p.state, p.y, p.next_state, p.cotangent,
                    p.d_next_state, p.d_x, p.d_state);
}

struct Span {
  int begin, end;
  __device__ __forceinline__ bool holds(int t) const { return begin <= t && t < end; }
};

// The part of a band that lies in one row: its steps from `begin` up to `end`. The steps of the
// state have negative numbers.
template <typename T>
struct Run {
  const Problem<T>& p;
  int64_t row;
  int begin, end;

  __device__ __forceinline__ int64_t offset(int t) const {
    return (row * p.steps + t) * p.channels;
  }
  __device__ __forceinline__ int64_t state_offset(int t) const {
    return ((row + 1) * (p.taps - 1) + t) * p.channels;
  }

  // The row's oldest step, and the oldest whose gradient this run writes.
  __device__ __forceinline__ int oldest() const { return p.state ? 1 - p.taps : 0; }
  __device__ __forceinline__ int oldest_owned() const { return begin ? begin : oldest(); }

  // Where the steps end whose results depend on this run's.
  __device__ __forceinline__ int horizon() const { return min(end + p.taps - 1, p.steps); }

  __device__ __forceinline__ const T* input(int t) const {
    return t < 0 ? p.state + state_offset(t) : p.x + offset(t);
  }
  // Null if it is not wanted.
  __device__ __forceinline__ T* gradient(int t) const {
    if (t < 0) return p.d_state ? p.d_state + state_offset(t) : nullptr;
    return p.d_x ? p.d_x + offset(t) : nullptr;
  }

  // Whether step `t` has another id than the step before it.
  __device__ __forceinline__ bool starts_sequence(int t) const {
    if (!p.ids || t <= 0 || t >= p.steps) return false;
    const int32_t* id = p.ids + row * p.steps + t;
    return __ldg(id) != __ldg(id - 1);
  }

  // How many earlier steps the window of step `t` sees. Taps beyond those are skipped, and not
  // multiplied by zero, so that no NaN passes between sequences.
  __device__ __forceinline__ int reach(int t) const {
    const int most = min(t - oldest(), p.taps - 1);
    if (!p.ids) return most;
    int seen = 0;
#pragma unroll 1
    while (seen < most && !starts_sequence(t - seen)) ++seen;
    return seen;
  }

  // The steps that the next state ends with. There are none if the call has no such state, or if
  // the row's length is out of range.
  __device__ __forceinline__ Span kept() const {
    if (!p.next_state && !p.d_next_state) return {0, 0};
    const int length = p.lengths ? __ldg(p.lengths + row) : p.steps;
    // A run that ends before the window of that state has nothing to do with it.
    if (length < 0 || length > p.steps || end + p.taps - 1 < length) return {0, 0};
    return {length ? length - min(reach(length - 1) + 1, p.taps - 1) : oldest(), length};
  }
};

// A block's place in the grid.
struct Place {
  int column;
  int64_t band, vmap_index;

  __device__ __forceinline__ explicit Place(const Bands& bands) {
    unsigned index = blockIdx.x;
    column = take_digit(index, bands.columns), band = take_digit(index, bands.count);
    vmap_index = index;
  }

  // The band's first row in scratch space of shape (vmap_size, bands, rows, channels).
  __device__ __forceinline__ int64_t scratch_row(const Bands& bands, int64_t rows) const {
    return (vmap_index * bands.count + band) * rows;
  }

  template <typename T, typename Body>
  __device__ __forceinline__ void each_run(const Problem<T>& p, const Bands& bands,
                                           Body body) const {
    const int64_t start = band * bands.length, first_row = start / p.steps;
    int64_t left = min(bands.length, p.batch * p.steps - start);
    Run<T> run{p, vmap_index * p.batch + first_row, static_cast<int>(start - first_row * p.steps)};
#pragma unroll 1
    for (; left > 0; ++run.row, run.begin = 0) {
      run.end = min(run.begin + left, int64_t{p.steps});
      left -= run.end - run.begin;
      body(run);
    }
  }
};

// Scratch space starts with the bands' partial sums, as (vmap_size, bands, taps + 1, channels). The
// last row is for the bias.
template <typename Real>
struct BandSums {
  const Real* sums;
  int64_t bands, kernel_size, channels;
  Real *d_kernel, *d_bias;

  JAX_OPS_INLINE int64_t size() const { return kernel_size + channels; }

  __device__ Summands<Real, Real> operator()(int64_t element) const {
    const int64_t at = take_digit(element, size()), vmap_index = element;
    const Real* first = sums + vmap_index * bands * size() + at;
    if (at < kernel_size)
      return {first, d_kernel ? d_kernel + vmap_index * kernel_size + at : nullptr};
    return {first, d_bias ? d_bias + vmap_index * channels + at - kernel_size : nullptr};
  }
};

template <typename T>
void launch_sum_bands(const Problem<T>& p, const Bands& bands, cudaStream_t stream) {
  if (!p.d_kernel && !p.d_bias) return;
  const int64_t kernel_size = int64_t{p.taps} * p.channels;
  const BandSums<Compute<T>> layout{p.scratch,  bands.count, kernel_size,
                                    p.channels, p.d_kernel,  p.d_bias};
  sum_parts<Compute<T>>(layout, p.vmap_size * layout.size(), bands.count, layout.size(), stream);
}

}  // namespace jax_ops::causal
