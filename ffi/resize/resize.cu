// A thread owns a few columns of the result, and walks down a strip of its rows. It sums each row
// of the source along z and x just once, sharing the loads with its neighbours through the L1
// cache, and does the sums along y in registers.

#include "common/floats.cuh"
#include "resize/resize.h"
#include "resize/strips.cuh"

namespace jax_ops::banded {
namespace {

constexpr int kThreads = 256;

// A pointer that stays in registers. The compiler would make it anew from its parts at each use.
template <typename T>
__device__ __forceinline__ T* held(T* pointer) {
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// Without signs, such a product is one instruction.
__device__ __forceinline__ uint64_t times(unsigned a, unsigned b) { return uint64_t{a} * b; }

template <typename Real>
__device__ __forceinline__ int first_of(const Band<Real>& band, int i) {
  return band.first ? __ldg(band.first + i) : i;
}

// The weights of row i from tap `start` on. Those that the row does not have are 0.
template <typename Real, int K>
__device__ __forceinline__ void weights_of(const Band<Real>& band, int i, int start,
                                           Real (&weights)[K]) {
  const Real* own = held(band.weights + times(i, band.pitch) + start);
#pragma unroll
  for (int k = 0; k < K; ++k) {
    weights[k] = static_cast<unsigned>(start + k) < band.taps ? __ldg(own + k) : 0;
  }
}

// Columns are counted in packs of V channels.
struct Plan {
  Radix lanes, slices, strips;  // A thread's place.
  Radix pixel;                  // The packs of one.
  int source_row, target_row;   // Likewise.
  int height;                   // Of a strip.
  // A thread's columns are neighbours that one access stores, or else `lanes.base` apart.
  bool neighbours;
  int steps[8];  // From each of the first taps to the next. Past the last, a thread stays there.
};

// One thread's columns. It loads KX taps of each at once, and keeps their weights if that is all.
// There may be more only with `kMore`.
template <typename T, int V, int KX, bool kMore>
class Columns {
 public:
  using Real = Compute<T>;
  static constexpr int kCount = std::min(kPack<T> / V, KX == 4 && V == 2 ? 2 : 16 / KX);

  struct Row {
    Real at[kCount * V];

    __device__ __forceinline__ void add(Real weight, const Row& other) {
      if (weight == 0) return;
#pragma unroll
      for (int i = 0; i < kCount * V; ++i) at[i] += weight * other.at[i];
    }
  };

  __device__ __forceinline__ Columns(const Problem<T>& p, const Plan& plan, int lane, int z,
                                     int64_t image)
      : p_(p), plan_(plan), first_(plan.neighbours ? lane * kCount : lane), z_(z) {
    source_ = held(reinterpret_cast<const Pack*>(p.source) +
                   (image * p.from[0] + first_of(p.z, z)) * p.from[1] * plan.source_row);
    target_ = (image * p.to[0] + z) * p.to[1] * plan.target_row + first_;
#pragma unroll
    for (int e = 0; e < kCount; ++e) {
      const int x = pixel(e);
      offsets_[e] = column(e) + (first_of(p.x, x) - x) * plan.pixel.base;
      weights_of(p.x, x, 0, weights_[e]);
    }
  }

  // Row y of the source, resized along z and x.
  __device__ __forceinline__ Row read(int y) {
    const Pack* line = source_ + times(y, plan_.source_row);
    Row total{};
#pragma unroll 1
    for (int k = 0;; line += times(p_.from[1], plan_.source_row)) {
      const Row own = along_x(line);
      if (!p_.z.first) return own;
      total.add(__ldg(p_.z.weights + times(z_, p_.z.pitch) + k), own);
      if (++k == p_.z.taps) return total;
    }
  }

  __device__ __forceinline__ void write(int y, const Row& row) const {
    const int64_t start = target_ + times(y, plan_.target_row);
    if (sizeof(T) == 2 && p_.wide_target) {
      store(p_.wide_target + start * V, row);
    } else if (kCount > 1 && plan_.neighbours) {
      *reinterpret_cast<Vector<T, kCount * V>*>(p_.target + start * V) = narrowed<T>(row.at);
    } else {
      store(p_.target + start * V, row);
    }
  }

 private:
  // As whole words, which the compiler does not take apart and put together again.
  using Pack = std::conditional_t<sizeof(T) == 2 && V == 1, unsigned short,
                                  Vector<unsigned, (sizeof(T) * V + 3) / 4>>;

  // Past the row's end a thread repeats the last column, and does not store it.
  __device__ __forceinline__ int column(int e) const {
    return min(first_ + e * (plan_.neighbours ? 1 : plan_.lanes.base), plan_.target_row - 1u);
  }
  __device__ __forceinline__ int pixel(int e) const {
    return plan_.pixel.divisor.quotient(column(e));
  }

  __device__ __forceinline__ void add(Row& sum, int e, Real weight, Pack pack) const {
    Real values[V];
    widen(bit_cast<Vector<T, V>>(pack), values);
#pragma unroll
    for (int v = 0; v < V; ++v) sum.at[e * V + v] += weight * values[v];
  }

  __device__ __forceinline__ Row along_x(const Pack* line) {
    Row sum{};
    int start = 0;
#pragma unroll 1
    do {
      Pack packs[kCount][KX];
#pragma unroll
      for (int e = 0; e < kCount; ++e) {
        if (kMore && p_.x.taps > KX) weights_of(p_.x, pixel(e), start, weights_[e]);
        asm volatile("" : "+r"(offsets_[e]));  // Or it would be kept as 64 bits.
        const Pack* tap = line + start * plan_.pixel.base + offsets_[e];
#pragma unroll
        for (int k = 0; k < KX; ++k) {
          packs[e][k] = *tap;
          tap += !kMore ? plan_.steps[k] : start + k + 1 < p_.x.taps ? plan_.pixel.base : 0;
        }
      }
#pragma unroll
      for (int i = 0; i < kCount * KX; ++i) {
        const int e = i % kCount, k = i / kCount;
        add(sum, e, weights_[e][k], packs[e][k]);
      }
    } while (kMore && (start += KX) < p_.x.taps);
    bool spoilt = false;
#pragma unroll
    for (Real value : sum.at) spoilt |= isnan(value);
    return spoilt ? without_zeros(line) : sum;
  }

  // A weight of 0 must hide what is not finite. Testing each one is slow, so only a NaN leads here.
  __device__ __forceinline__ Row without_zeros(const Pack* line) const {
    Row sum{};
#pragma unroll 1
    for (int k = 0; k < p_.x.taps; ++k, line += plan_.pixel.base) {
#pragma unroll
      for (int e = 0; e < kCount; ++e) {
        const Real weight = p_.x.weights[int64_t{pixel(e)} * p_.x.pitch + k];
        if (weight != 0) add(sum, e, weight, line[offsets_[e]]);
      }
    }
    return sum;
  }

  template <typename To>
  __device__ __forceinline__ void store(To* to, const Row& row) const {
    auto* own = reinterpret_cast<Vector<To, V>*>(to);
#pragma unroll
    for (int e = 0; e < kCount; ++e) {
      if (e > 0 && first_ + e * plan_.lanes.base >= plan_.target_row) break;
      Real values[V];
#pragma unroll
      for (int v = 0; v < V; ++v) values[v] = row.at[e * V + v];
      *own = narrowed<To>(values), own += plan_.lanes.base;
    }
  }

  const Problem<T>& p_;
  const Plan& plan_;
  unsigned first_;  // Its first column.
  int z_;
  const Pack* source_;
  int64_t target_;
  int offsets_[kCount];
  Real weights_[kCount][KX];
};

// Which kernels take any number of taps along x.
template <int KY, int KX>
constexpr bool kManyTaps = KY == 4 && KX > 1;

template <typename Row, int K>
__device__ __forceinline__ void advance(Row (&window)[K], const Row& last) {
#pragma unroll
  for (int k = 1; k < K; ++k) window[k - 1] = window[k];
  window[K - 1] = last;
}

// Where a result reads at most KY rows, the window holds the last rows that were read.
template <int KY, typename T, typename Own>
__device__ __forceinline__ void gather(const Problem<T>& p, Own& columns, int begin, int end) {
  typename Own::Row window[KY] = {};
#pragma unroll 1
  for (int y = begin, next = 0; y < end; ++y) {
    const int first = first_of(p.y, y);
    Compute<T> weights[KY];
    weights_of(p.y, y, p.y.taps - KY, weights);
#pragma unroll 1
    for (next = max(next, first); next < first + p.y.taps; ++next) {
      advance(window, columns.read(next));
    }
    typename Own::Row sum{};
#pragma unroll
    for (int k = 0; k < KY; ++k) sum.add(weights[k], window[k]);
    columns.write(y, sum);
  }
}

// Where a row of the source reaches at most KY results, the window holds their unfinished sums.
template <int KY, typename T, typename Own>
__device__ __forceinline__ void scatter(const Problem<T>& p, Own& columns, int begin, int end) {
  typename Own::Row window[KY] = {};
  int next = first_of(p.y, begin), reached = first_of(p.y_transposed, next);
#pragma unroll 1
  for (int y = min(reached, begin); y < end; ++y) {
#pragma unroll 1
    while (reached <= y) {
      Compute<T> weights[KY];
      weights_of(p.y_transposed, next, 0, weights);
      reached = next + 1 < p.from[1] ? first_of(p.y_transposed, next + 1) : INT_MAX;
      const auto row = columns.read(next++);
#pragma unroll
      for (int k = 0; k < KY; ++k) window[k].add(weights[k], row);
    }
    if (y >= begin) columns.write(y, window[0]);
    advance(window, {});
  }
}

template <typename T, int V, int KY, int KX, bool kScatters>
__global__ void __launch_bounds__(kThreads, KY == 2 && sizeof(T) < 8 ? 3 : 2)
    walk(const __grid_constant__ Problem<T> p, const __grid_constant__ Plan plan) {
  int64_t index = thread_index();
  const int lane = plan.lanes.take(index), z = plan.slices.take(index);
  const int begin = plan.strips.take(index) * plan.height;
  if (index >= p.images) return;
  Columns<T, V, KX, kManyTaps<KY, KX>> columns(p, plan, lane, z, index);
  const int end = min(begin + plan.height, p.to[1]);
  if constexpr (kScatters) {
    scatter<KY>(p, columns, begin, end);
  } else {
    gather<KY>(p, columns, begin, end);
  }
}

template <typename T, int V, int KY, int KX, bool kScatters>
void launch_walk(const Problem<T>& p, cudaStream_t stream) {
  const auto kernel = walk<T, V, KY, KX, kScatters>;
  const int pixel = p.channels / V, row = p.to[2] * pixel;
  constexpr int kCount = Columns<T, V, KX, kManyTaps<KY, KX>>::kCount;
  // Neighbouring columns spread a warp's loads, which matters where they outnumber the stores.
  const bool neighbours =
      p.to[2] >= p.from[2] && row % kCount == 0 && p.target && aligned_to(16, p.target);
  int lanes = ceil_div(row, kCount);
  // Whole warps keep their accesses on the bounds of cache lines.
  if (!neighbours && lanes > 4 * kWarp)
    lanes = std::min<int64_t>(ceil_div(lanes, kWarp) * kWarp, row);
  const int64_t walkers = p.images * p.to[0] * lanes;
  const int height =
      strip_height(p.to[1], walkers, resident_blocks(kernel, kThreads, 0) * kThreads);
  const int strips = ceil_div(p.to[1], height);
  Plan plan{Radix(lanes), Radix(p.to[0]), Radix(strips), Radix(pixel), p.from[2] * pixel,
            row,          height,         neighbours};
  std::fill_n(plan.steps, std::min(p.x.taps, KX) - 1, pixel);
  launch(kernel, ceil_div(walkers * strips, kThreads), kThreads, 0, stream, p, plan);
}

template <typename T, int V>
void with_packs(const Problem<T>& p, cudaStream_t stream) {
  const int reads = p.y.taps, reaches = p.y_transposed.taps;
  require(std::min(reads, reaches) <= 4, "the matrix along y has too many taps");
  if (reads <= 2 && p.x.taps <= 2) return launch_walk<T, V, 2, 2, false>(p, stream);
  if (reads <= 2 || (reads <= 4 && reaches > 2)) return launch_walk<T, V, 4, 4, false>(p, stream);
  if (p.x.taps == 1 && reaches <= 2) return launch_walk<T, V, 2, 1, true>(p, stream);
  if (p.x.taps == 1) return launch_walk<T, V, 4, 1, true>(p, stream);
  if (reaches > 2 || p.x.taps > 8) return launch_walk<T, V, 4, 8, true>(p, stream);
  if (p.x.taps > 4) return launch_walk<T, V, 2, 8, true>(p, stream);
  launch_walk<T, V, 2, 4, true>(p, stream);
}

}  // namespace

template <typename T>
void resample(const Problem<T>& p, cudaStream_t stream) {
  const auto fits = [&](int values) {
    return p.channels % values == 0 && aligned_to(values * sizeof(T), p.source, p.target) &&
           aligned_to(16, p.wide_target);
  };
  if (fits(kPack<T>)) return with_packs<T, kPack<T>>(p, stream);
  if constexpr (sizeof(T) == 2) {
    if (fits(2)) return with_packs<T, 2>(p, stream);
  }
  with_packs<T, 1>(p, stream);
}

#define INSTANTIATE(T) template void resample(const Problem<T>&, cudaStream_t);
JAX_OPS_EACH_FLOAT(INSTANTIATE)

}  // namespace jax_ops::banded
