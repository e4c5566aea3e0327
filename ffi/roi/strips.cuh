// The gradient of the mean for few channels and many bins, as when photographs or masks are
// cropped. Like tiles.cuh it has no atomics, but its lanes run along the image and not along the
// channels.
//
// A warp owns a strip of 4 x 32 pixels of up to 4 channels, and goes through the boxes that touch
// it in order, 32 columns of bins at a time. Bilinear weights are separable. First each lane sums
// one column of bins onto the strip's 4 rows, so that the warp reads runs of the cotangent. Then
// each lane collects, for one column of pixels, the sums of the lanes whose bins touch it.
//
// Crops of RGB frames use under a quarter of an H100's memory bandwidth, so a half type saves no
// time. This kernel is limited by the waits of its few warps. The forward pass is limited by
// instructions, which issue in three quarters of its cycles.
#pragma once

#include "common/lanes.cuh"
#include "roi/tiles.cuh"

namespace jax_ops::roi::strips {

constexpr int kRows = tiles::kSide, kChannels = 4;
constexpr int kWarps = 4;
constexpr int kBins = kWarp / kRows;

// For each row of the strip and each channel.
template <typename Real>
using Sums = Real[kRows][kChannels];

// A warp's part of a map.
struct Strip {
  int top, left, height, width, channels;  // The last is how many of its channels exist.
};

// The weights of 8 bins on a strip's 4 rows, one in each lane.
template <typename Real>
struct Weights {
  Real own = 0;
  unsigned touching;

  __device__ __forceinline__ Weights(const Span<Real>* spans, int bins, int first_pixel, int size,
                                     int sample_limit) {
    const int bin = threadIdx.x % kWarp / kRows;
    if (bin < bins) {
      const Line<Real> line(spans[bin], size, sample_limit);
      if (line.count > 0) own = line.weight_of(first_pixel + threadIdx.x % kRows) * line.factor;
    }
    touching = __ballot_sync(kAllLanes, own != 0);
  }
};

// The first of a box's rows of bins that touch the strip, and the one after the last.
template <typename T>
__device__ __forceinline__ int2 rows_on(const Strip& strip, const Problem<T>& p,
                                        const Span<Compute<T>>* spans) {
  int2 rows{p.rows, 0};
  for (int first = 0; first < p.rows; first += kWarp) {
    const int row = first + threadIdx.x % kWarp;
    const int2 pixels =
        Line<Compute<T>>(spans[min(row, p.rows - 1)], strip.height, p.sample_limit).reach();
    const bool touches = row < p.rows && pixels.x < strip.top + kRows && pixels.y >= strip.top;
    if (const unsigned lanes = __ballot_sync(kAllLanes, touches)) {
      rows = {min(rows.x, first + __ffs(lanes) - 1), first + kWarp - __clz(lanes)};
    }
  }
  return rows;
}

// Sums the lane's column of bins, whose cotangent starts at `column`. It is null for an idle lane.
template <typename T, typename Real = Compute<T>>
__device__ __forceinline__ void sum_down(const Strip& strip, const Problem<T>& p,
                                         const Span<Real>* spans, int2 rows, const T* column,
                                         Sums<Real>& sums) {
  const int64_t pitch = int64_t{p.columns} * p.channels;
#pragma unroll 1
  for (int first = rows.x; first < rows.y; first += kBins) {
    // All loads start before the first is needed: under a small box, a strip has hundreds of rows.
    // A conversion would wait for its load, so each value keeps its type until then.
    T g[kBins][kChannels];
#pragma unroll
    for (int i = 0; i < kBins * kChannels; ++i) {
      const int row = first + i / kChannels, k = i % kChannels;
      const bool there = column && row < rows.y && k < strip.channels;
      g[i / kChannels][k] = there ? column[row * pitch + k] : T{};
    }
    const Weights<Real> down(spans + first, rows.y - first, strip.top, strip.height,
                             p.sample_limit);
#pragma unroll
    for (int i = 0; i < kBins * kRows; ++i) {
      if (!(down.touching >> i & 1)) continue;
      const Real weight = __shfl_sync(kAllLanes, down.own, i);
#pragma unroll
      for (int k = 0; k < kChannels; ++k) sums[i % kRows][k] += Real(g[i / kRows][k]) * weight;
    }
  }
}

// Adds to the lane's column of pixels the `columns` of the lanes in `touching`.
template <typename Real>
__device__ __forceinline__ void sum_across(const Strip& strip, const Span<Real>* spans,
                                           int sample_limit, unsigned touching,
                                           const Sums<Real>& columns, Sums<Real>& sums) {
  for (; __any_sync(kAllLanes, touching); touching &= touching - 1) {
    const int bin = touching ? __ffs(touching) - 1 : 0;
    const Line<Real> line(spans[bin], strip.width, sample_limit);
    const int x = strip.left + threadIdx.x % kWarp;
    const Real weight = touching ? line.weight_of(x) * line.factor : 0;
#pragma unroll
    for (int i = 0; i < kRows * kChannels; ++i) {
      const Real term = __shfl_sync(kAllLanes, columns[i / kChannels][i % kChannels], bin);
      if (weight != 0) sums[i / kChannels][i % kChannels] += term * weight;
    }
  }
}

template <typename T, typename Real = Compute<T>>
__device__ __forceinline__ void add_box(const Strip& strip, const Problem<T>& p, int box,
                                        const T* cotangent, Sums<Real>& sums) {
  const Span<Real>* spans = p.spans + int64_t{box} * (p.rows + p.columns);
  const int2 rows = rows_on(strip, p, spans);
#pragma unroll 1
  for (int first = 0; first < p.columns && rows.x < rows.y; first += kWarp) {
    const int column = first + threadIdx.x % kWarp;
    const Span<Real> span = spans[p.rows + min(column, p.columns - 1)];
    const int2 pixels = Line<Real>(span, strip.width, p.sample_limit).reach();
    const int low = pixels.x - strip.left, high = pixels.y - strip.left;
    const bool touches = column < p.columns && low < kWarp && high >= 0;
    const unsigned lanes = __ballot_sync(kAllLanes, touches);
    if (!lanes) continue;
    Sums<Real> columns = {};
    sum_down(strip, p, spans, rows,
             touches ? cotangent + (int64_t{box} * p.bins() + column) * p.channels : nullptr,
             columns);
    const unsigned touching =
        lanes & LaneOrder(max(low, 0)).at_most() & LaneOrder(min(high, kWarp - 1)).at_least();
    sum_across(strip, spans + p.rows + first, p.sample_limit, touching, columns, sums);
  }
}

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarp, sizeof(T) == 8 ? 2 : 4)
    kernel(const __grid_constant__ Problem<T> p, const __grid_constant__ Gradients<T> d,
           const __grid_constant__ tiles::Counts counts) {
  int64_t task = thread_index() / kWarp;
  if (task >= counts.warps) return;
  const int channel = take_digit(task, counts.slices) * kChannels;
  int place = take_digit(task, counts.upto[p.levels - 1]), level = 0;
  const int image = task;
  while (place >= counts.upto[level]) ++level;
  if (level > 0) place -= counts.upto[level - 1];
  const int height = p.level[level].height, width = p.level[level].width;
  const int left = take_digit(place, ceil_div(width, kWarp)) * kWarp, top = place * kRows;
  const Strip strip{top, left, height, width, min(p.channels - channel, kChannels)};

  Sums<Compute<T>> sums = {};
  const int4 pixels{top, top + kRows - 1, left, left + kWarp - 1};
  const int2 range = range_of(p, image);
  for (unsigned first = range.x, end = max(range.y, 0); first < end; first += kWarp) {
    unsigned boxes = tiles::boxes_on(p, d, image, level, pixels, first, end);
    for (; boxes; boxes &= boxes - 1) {
      add_box(strip, p, first + __ffs(boxes) - 1, d.cotangent + channel, sums);
    }
  }

  const int x = left + threadIdx.x % kWarp;
#pragma unroll
  for (int i = 0; i < kRows * kChannels; ++i) {
    const int y = top + i / kChannels, k = i % kChannels;
    const int64_t at = ((int64_t{image} * height + y) * width + x) * p.channels + channel + k;
    if (y < height && x < width && k < strip.channels) {
      d.maps[level][at] = T(sums[i / kChannels][k]);
    }
  }
}

// Strips go over a box once for every 4 channels, which pays where it has many bins.
template <typename T>
bool suit(const Problem<T>& p) {
  const int64_t pieces = ceil_div(p.rows, kBins) * ceil_div(p.columns, kBins);
  return ceil_div(p.channels, kChannels) <= pieces && !tiles::crowded(p);
}

template <typename T>
void backward(const Problem<T>& p, const Gradients<T>& d, cudaStream_t stream) {
  const tiles::Counts counts(p, d, kRows, kWarp, kChannels);
  launch(kernel<T>, ceil_div(counts.warps, kWarps), kWarps * kWarp, 0, stream, p, d, counts);
}

}  // namespace jax_ops::roi::strips
