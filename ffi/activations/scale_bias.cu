// The tail of a convolution block, with all three gradients in one pass.
//
// A thread goes down one column of packs, so the channels of its values never change, and their
// scales, biases and sums stay in registers. A block adds up its rows of threads in a fixed order.

#include "activations/formulas.cuh"
#include "common/shared.cuh"
#include "jax_ops/launch.cuh"

namespace jax_ops::activations {
namespace {

// The pack at `at` in an array of `size` values, which it may stick out of at either end.
template <typename T>
struct Place {
  static constexpr int N = kPack<T>;
  int64_t at, size;
  bool aligned;

  __device__ __forceinline__ bool whole() const { return aligned && at >= 0 && at + N <= size; }
  __device__ __forceinline__ bool holds(int i) const { return at + i >= 0 && at + i < size; }

  __device__ __forceinline__ uint4 load(const T* array) const {
    if (whole()) return __ldg(reinterpret_cast<const uint4*>(array + at));
    Vector<T, N> pack{};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (holds(i)) pack.at[i] = array[at + i];
    }
    return bit_cast<uint4>(pack);
  }

  __device__ __forceinline__ void store(T* array, const Compute<T> (&values)[N]) const {
    if (whole()) return store_pack(array + at, values);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (holds(i)) array[at + i] = T(values[i]);
    }
  }
};

template <typename T, bool kBackward>
__global__ void __launch_bounds__(kMaxScaleBiasThreads, sizeof(T) == 8 ? 1
                                                        : kBackward    ? 2
                                                                       : 4)
    kernel(const __grid_constant__ ScaleBias<T> p, unsigned columns, unsigned bands,
           Divisor by_period, bool aligned) {
  using Real = Compute<T>;
  constexpr int N = kPack<T>;
  unsigned array_index = blockIdx.x;
  const int y = threadIdx.x / p.width;
  const int column = (take_digit(array_index, columns) * p.width + threadIdx.x % p.width) * N;
  const unsigned band = take_digit(array_index, bands);
  const int64_t origin = array_index * p.size, step = int64_t{p.height} * p.row;
  const int first = column - origin % N;  // Packs are aligned, wherever the array starts.
  const bool active = column < p.row;

  Real scale[N], bias[N], sums[2][N] = {};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const int place = first + i + (first + i < 0 ? p.row : 0);
    const int64_t own =
        int64_t{array_index} * p.period + place - by_period.quotient(place) * p.period;
    scale[i] = __ldg(p.scale + own), bias[i] = __ldg(p.bias + own);
  }

  struct Loaded {
    uint4 x, cotangent;
  };
  const int64_t start = band * step * p.depth + int64_t{y} * p.row + first;
  const int64_t stop = active ? min(start + step * p.depth, p.size) : start;
  const auto load = [&](int64_t at) {
    Loaded loaded{};
    if (at >= stop) return loaded;
    loaded.x = Place<T>{at, p.size, aligned}.load(p.x + origin);
    if (kBackward) loaded.cotangent = Place<T>{at, p.size, aligned}.load(p.cotangent + origin);
    return loaded;
  };
  // Two rows are on their way while a third is worked on.
  Loaded next = load(start), later = load(start + step);
#pragma unroll 1
  for (Place<T> place{start, p.size, aligned}; place.at < stop; place.at += step) {
    Real x[N], g[N], z[N];
    unpack<T>(next.x, x), unpack<T>(next.cotangent, g);
    next = later, later = load(place.at + 2 * step);
#pragma unroll
    for (int i = 0; i < N; ++i) z[i] = fma(x[i], scale[i], bias[i]);
    typename Formulas<T>::Point points[N];
    evaluate<T>(p.name, z, points, p.alpha);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Real d_z = pull_back(p.name, points[i].slope, g[i]);
      z[i] = kBackward ? d_z * scale[i] : points[i].value;
      g[i] = d_z;
    }
    if (kBackward && !place.whole()) {
#pragma unroll
      for (int i = 0; i < N; ++i) g[i] = place.holds(i) ? g[i] : 0;
    }
#pragma unroll
    for (int i = 0; i < N; ++i) sums[0][i] += g[i] * x[i], sums[1][i] += g[i];
    if (p.result) place.store(p.result + origin, z);
  }
  if (!kBackward || !p.sums) return;

  Real* cells = shared_memory<Real>() + threadIdx.x;
  for (int upper = p.height; upper > 1;) {
    const int lower = (upper + 1) / 2;
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) {
      if (lower <= y && y < upper) cells[i * blockDim.x] = sums[i / N][i % N];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) {
      if (y + lower < upper) sums[i / N][i % N] += cells[i * blockDim.x + lower * p.width];
    }
    upper = lower;
  }
  if (y > 0 || !active) return;
  Real* to = p.sums + (int64_t{array_index} * bands + band) * 2 * p.row + first;
#pragma unroll
  for (int i = 0; i < 2 * N; ++i) {
    to[int64_t{i / N} * p.row + i % N + (first + i % N < 0 ? p.row : 0)] = sums[i / N][i % N];
  }
}

}  // namespace

template <typename T>
void scale_bias(const ScaleBias<T>& p, cudaStream_t stream) {
  const int64_t columns = ceil_div(p.row / kPack<T>, p.width);
  const int threads = p.width * p.height;
  launch(p.cotangent ? kernel<T, true> : kernel<T, false>, p.count * p.bands * columns, threads,
         p.sums ? 2 * kPack<T> * threads * sizeof(Compute<T>) : 0, stream, p, columns, p.bands,
         Divisor(p.period), aligned_to(16, p.x, p.cotangent, p.result));
}

#define INSTANTIATE(T) template void scale_bias(const ScaleBias<T>&, cudaStream_t);
JAX_OPS_EACH_FLOAT(INSTANTIATE)

}  // namespace jax_ops::activations
