// col2im gathers: a thread owns V channels of one pixel in a few images, and sums the windows that
// cover it in a fixed order. So it needs no atomics, and reads each value of the columns once.

#include <numeric>

#include "common/floats.cuh"
#include "im2col/im2col.h"
#include "jax_ops/launch.cuh"

namespace jax_ops::columns {
namespace {

// The x in [0, modulus) for which x * value leaves 1. The two have no common factor.
int inverse_of(int64_t value, int64_t modulus) {
  int64_t x = 1, next_x = 0;
  for (int64_t rest = modulus; rest != 0; std::swap(value, rest), std::swap(x, next_x)) {
    x -= value / rest * next_x;
    value %= rest;
  }
  return (x % modulus + modulus) % modulus;
}

// The windows that cover a coordinate: `count` of them, from `offset` on in the columns.
struct Cover {
  int64_t offset;
  int count;
};

// Along one axis, tap k of window o lies at o * stride + k * dilation. With the common factor of
// the two steps taken out, the next window on a coordinate is o - dilation, with tap k + stride.
struct Axis {
  Radix pixels, common, stride, dilation;
  int inverse, low, size, windows;
  int64_t tap_pitch, window_pitch, step;

  Axis() = default;
  Axis(const Window& w, int a, int64_t tap_pitch, int64_t window_pitch)
      : pixels(w.input[a]),
        common(std::gcd(w.stride[a], w.dilation[a])),
        stride(w.stride[a] / common.base),
        dilation(w.dilation[a] / common.base),
        inverse(inverse_of(dilation.base, stride.base)),
        low(w.low[a]),
        size(w.size[a]),
        windows(w.output[a]),
        tap_pitch(tap_pitch),
        window_pitch(window_pitch),
        step(size > stride.base && windows > dilation.base
                 ? stride.base * tap_pitch - dilation.base * window_pitch
                 : 0) {}

  template <bool kDilated>
  __device__ __forceinline__ Cover cover(int coordinate) const {
    int at = coordinate + low, window, tap, first, last;
    if constexpr (kDilated) {
      int64_t reduced = at;
      if (common.take(reduced) != 0) return {0, 0};
      int64_t product = reduced * inverse;
      tap = stride.take(product);
      if (int64_t{tap} * dilation.base > reduced) return {0, 0};
      window = stride.divisor.quotient(reduced - tap * dilation.base);
      first = window < windows ? 0 : dilation.divisor.quotient(window - windows) + 1;
      last = dilation.divisor.quotient(window);
    } else {
      window = stride.divisor.quotient(at), tap = at - window * stride.base;
      first = max(window - windows + 1, 0), last = window;
    }
    if (tap >= size) return {0, 0};
    last = min(last, stride.divisor.quotient(size - 1 - tap));
    if (last < first) return {0, 0};
    tap += first * stride.base, window -= first * dilation.base;
    return {tap * tap_pitch + window * window_pitch, last - first + 1};
  }
};

// Pitches count vectors of channels.
struct Plan {
  Axis axes[3];
  Radix vectors;
  int64_t images, image_pitch, columns_pitch;

  Plan(const Problem& p, int vectors) : vectors(vectors), images(p.images) {
    const Window& w = p.window;
    int64_t tap_pitch = p.planar ? w.output_plane() : vectors;
    int64_t window_pitch = p.planar ? 1 : int64_t{vectors} * w.taps();
    for (int a = 2; a >= 0; tap_pitch *= w.size[a], window_pitch *= w.output[a], --a) {
      axes[a] = Axis(w, a, tap_pitch, window_pitch);
    }
    image_pitch = w.input_plane() * vectors;
    columns_pitch = w.output_plane() * w.taps() * vectors;
  }
};

// A thread has N images, and starts the loads of kRows by kColumns windows together.
template <typename T, int V, bool kDilated, int N, int kRows, int kColumns>
__global__ void __launch_bounds__(256, 4)
    kernel(const __grid_constant__ Plan p, const Vector<T, V>* __restrict__ columns,
           Vector<T, V>* __restrict__ image) {
  int64_t chunk = thread_index();
  const int vector = p.vectors.take(chunk);
  const Cover x = p.axes[2].cover<kDilated>(p.axes[2].pixels.take(chunk));
  const Cover y = p.axes[1].cover<kDilated>(p.axes[1].pixels.take(chunk));
  const Cover z = p.axes[0].cover<kDilated>(p.axes[0].pixels.take(chunk));
  if (chunk * N >= p.images) return;
  const int images = min(p.images - chunk * N, int64_t{N});
  columns += chunk * N * p.columns_pitch + z.offset + y.offset + x.offset + vector;

  Compute<T> sums[N][V] = {};
#pragma unroll 1
  for (int i = 0; i < z.count; ++i, columns += p.axes[0].step) {
    const auto* row = columns;
#pragma unroll 1
    for (int rows = y.count; rows > 0; rows -= kRows, row += kRows * p.axes[1].step) {
      const auto* at = row;
#pragma unroll 1
      for (int left = x.count; left > 0; left -= kColumns) {
        Vector<T, V> values[kColumns][kRows][N] = {};
#pragma unroll
        for (int k = 0; k < kColumns; ++k, at += p.axes[2].step) {
#pragma unroll
          for (int e = 0; e < kRows * N; ++e) {
            const int j = e / N, n = e % N;
            if (k < left && j < rows && n < images)
              values[k][j][n] = at[j * p.axes[1].step + n * p.columns_pitch];
          }
        }
#pragma unroll
        for (int k = 0; k < kColumns; ++k) {
          if (k > 0 && k >= left) break;
#pragma unroll
          for (int e = 0; e < kRows * N * V; ++e)
            sums[e / V % N][e % V] += Compute<T>(values[k][e / V / N][e / V % N].at[e % V]);
        }
      }
    }
  }
  image += thread_index() + chunk * (N - 1) * p.image_pitch;
#pragma unroll
  for (int n = 0; n < N; ++n) {
    Vector<T, V> result;
#pragma unroll
    for (int v = 0; v < V; ++v) result.at[v] = T(sums[n][v]);
    if (n < images) image[n * p.image_pitch] = result;
  }
}

template <typename T, int V = kPack<T>>
void run(const Problem& p, const T* columns, T* image, cudaStream_t stream) {
  if constexpr (V > 1) {
    if (p.channels % V || !aligned_to(V * sizeof(T), columns, image)) {
      return run<T, V / 2>(p, columns, image, stream);
    }
  }
  const Plan plan(p, p.channels / V);
  const Window& w = p.window;
  const auto start = [&](auto chosen, int images) {
    launch_over(chosen, ceil_div(p.images, images) * plan.image_pitch, stream, plan,
                reinterpret_cast<const Vector<T, V>*>(columns),
                reinterpret_cast<Vector<T, V>*>(image));
  };
  // Narrow vectors take more images, or more rows of windows, to have enough bytes on their way.
  constexpr int N = std::min<int>(16 / sizeof(T) / V, 4);
  if (std::max({w.dilation[0], w.dilation[1], w.dilation[2]}) > 1)
    return start(kernel<T, V, true, N, 1, 4>, N);
  if constexpr (N == 4) {
    if (ceil_div(w.size[1], w.stride[1]) == 3 && ceil_div(w.size[2], w.stride[2]) == 3)
      return start(kernel<T, V, false, 2, 3, 3>, 2);
  }
  start(kernel<T, V, false, N, 1, 4>, N);
}

}  // namespace

template <typename T>
void col2im(const Problem& problem, const T* columns, T* image, cudaStream_t stream) {
  const Problem p = simplified(problem);
  if (!p.planar && p.window.tiles()) return move_back(p, sizeof(T), columns, image, stream);
  run(p, columns, image, stream);
}

#define INSTANTIATE(T) template void col2im(const Problem&, const T*, T*, cudaStream_t);
JAX_OPS_EACH_FLOAT(INSTANTIATE)

}  // namespace jax_ops::columns
