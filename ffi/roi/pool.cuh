// The pooling core: one bin's value, and the terms of its gradient.
#pragma once

#include "common/floats.cuh"
#include "common/launch.cuh"
#include "roi/roi.h"

namespace jax_ops::roi {

// V neighbouring channels, which move in one access.
template <typename T, int V>
struct alignas(sizeof(T) * V > 16 ? 16 : sizeof(T) * V) Channel {
  T at[V];
};

// A sample blends pixels `low` and `high`.
template <typename Real>
struct Sample {
  int low, high;
  Real fraction;
};

// A span on a map of `size` pixels. Whatever the span holds, its samples lie on the map.
template <typename Real>
struct Line {
  Real first, step, factor;
  int count, size;

  __device__ __forceinline__ Line(Span<Real> span, int size, int sample_limit)
      : first(span.first), step(span.step), factor(span.factor), size(size) {
    count = min(static_cast<int>(span.count), sample_limit);
  }

  __device__ __forceinline__ Real position(int s) const {
    return fmin(fmax(first + step * s, Real{0}), static_cast<Real>(size - 1));
  }
  __device__ __forceinline__ Sample<Real> operator[](int s) const {
    const Real at = position(s), below = floor(at);
    const int low = below;
    return {low, min(low + 1, size - 1), at - below};
  }

  // Calls visit(pixel, the sum of its weights), once for each pixel if the samples are in order.
  template <typename Visit>
  __device__ __forceinline__ void for_each_pixel(Visit visit) const {
    if (count <= 0) return;
    Sample<Real> sample = (*this)[0];
    Real spill = 0;
    for (int s = 0, pixel = 0; s < count || spill != 0;) {
      pixel = spill != 0 ? pixel + 1 : sample.low;
      Real weight = spill;
      for (spill = 0; s < count && sample.low == pixel; sample = (*this)[++s]) {
        weight += 1 - sample.fraction, spill += sample.fraction;
      }
      visit(pixel, weight);
    }
  }

  // The same sum for one pixel.
  __device__ __forceinline__ Real weight_of(int pixel) const {
    const Real skipped = pixel == 0 ? 0 : (pixel - 1 - first) / step;
    Real weight = 0;
    for (int s = fmin(fmax(skipped, Real{0}), static_cast<Real>(count)); s < count; ++s) {
      const Real distance = position(s) - pixel;
      if (distance >= 1) break;
      weight += fmax(1 - fabs(distance), Real{0});
    }
    return weight;
  }
};

template <typename Real>
struct Bin {
  Line<Real> y, x;

  template <typename T>
  __device__ __forceinline__ Bin(const Problem<T>& p, const Level<T>& level, int box, int row,
                                 int column)
      : y(p.spans[int64_t{box} * (p.rows + p.columns) + row], level.height, p.sample_limit),
        x(p.spans[int64_t{box} * (p.rows + p.columns) + p.rows + column], level.width,
          p.sample_limit) {}

  // Calls visit(i, j, values) for each sample. `read(pixel)` gives V channels. Written as two
  // steps from a pixel, a flat region gives exactly its value, and so true ties.
  template <int V, typename Read, typename Visit>
  __device__ __forceinline__ void for_each_sample(Read read, Visit visit) const {
    for (int i = 0; i < y.count; ++i) {
      const Sample<Real> v = y[i];
      const int upper = v.low * x.size, lower = v.high * x.size;
#pragma unroll 2
      for (int j = 0; j < x.count; ++j) {
        const Sample<Real> h = x[j];
        const auto a = read(upper + h.low), b = read(upper + h.high);
        const auto c = read(lower + h.low), d = read(lower + h.high);
        Real values[V];
#pragma unroll
        for (int k = 0; k < V; ++k) {
          const Real top = Real(a.at[k]) + (Real(b.at[k]) - Real(a.at[k])) * h.fraction;
          const Real bottom = Real(c.at[k]) + (Real(d.at[k]) - Real(c.at[k])) * h.fraction;
          values[k] = top + (bottom - top) * v.fraction;
        }
        visit(i, j, values);
      }
    }
  }

  template <bool kMax, typename T, int V, typename Read>
  __device__ __forceinline__ Channel<T, V> pool(Read read) const {
    const bool some = y.count > 0 && x.count > 0, all = some && y.factor == 0 && x.factor == 0;
    Real total[V];
    for (Real& value : total) value = kMax && all ? -kInfinity<Real> : 0;
    for_each_sample<V>(read, [&](int, int, const Real(&values)[V]) {
#pragma unroll
      for (int k = 0; k < V; ++k) {
        total[k] = !kMax ? total[k] + values[k] : beats(values[k], total[k]) ? values[k] : total[k];
      }
    });
    Channel<T, V> result;
#pragma unroll
    for (int k = 0; k < V; ++k) {
      result.at[k] = T(!kMax ? total[k] * y.factor * x.factor : isnan(y.factor) ? y.factor : total[k]);
    }
    return result;
  }

  // Calls add(pixel, term) for the terms of one channel's gradient.
  template <bool kMax, typename Read, typename Add>
  __device__ __forceinline__ void spread(Real cotangent, Read read, Add add) const {
    if (y.count <= 0 || x.count <= 0) return;
    if constexpr (kMax) {
      Real best = 0;
      int best_i = 0, best_j = 0;
      for_each_sample<1>(read, [&](int i, int j, const Real(&value)[1]) {
        if ((i == 0 && j == 0) || beats(value[0], best)) best = value[0], best_i = i, best_j = j;
      });
      // A sample off the map has the value 0, and wins a tie if it comes first.
      const int above = y.factor, beside = x.factor;
      const bool earlier = (above | beside) & 1 || (beside && best_i > 0);
      if ((best < 0 && (above || beside)) || (best == 0 && earlier)) return;
      const Sample<Real> v = y[best_i], h = x[best_j];
#pragma unroll 1
      for (int corner = 0; corner < 4; ++corner) {
        const Real weight = (corner & 2 ? v.fraction : 1 - v.fraction) *
                            (corner & 1 ? h.fraction : 1 - h.fraction);
        const int pixel = (corner & 2 ? v.high : v.low) * x.size + (corner & 1 ? h.high : h.low);
        if (weight != 0) add(pixel, cotangent * weight);
      }
    } else {
      y.for_each_pixel([&](int row, Real weight) {
        const Real share = cotangent * (weight * y.factor);
        x.for_each_pixel(
            [&](int column, Real across) { add(row * x.size + column, share * (across * x.factor)); });
      });
    }
  }

 private:
  // NaN is the largest of all.
  static __device__ __forceinline__ bool beats(Real value, Real best) {
    return !(value <= best) && !isnan(best);
  }
};

// A box's image and level, which are forced into range.
template <typename T>
__device__ __forceinline__ int2 source_of(const Problem<T>& p, int box) {
  const int2 source = __ldg(p.sources + box);
  return {max(min(source.x, p.images - 1), 0), max(min(source.y, p.levels - 1), 0)};
}

template <typename T>
__device__ __forceinline__ int2 range_of(const Problem<T>& p, int image) {
  const int2 range = __ldg(p.ranges + image);
  return {max(min(range.x, p.boxes), 0), min(range.y, p.boxes)};
}

}  // namespace jax_ops::roi
