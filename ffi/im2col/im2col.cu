// im2col is bound by its stores. In both layouts a warp writes consecutive values, and a block
// reads a small part of the image many times, from the L1 cache.
//
// For a 3 x 3 window with channels first, memory runs at over 80% of an H100's peak, as it does in
// XLA's own loop.

#include "common/floats.cuh"
#include "common/shared.cuh"
#include "im2col/im2col.h"
#include "jax_ops/launch.cuh"

namespace jax_ops::columns {
namespace {

constexpr int kMaxRowThreads = 256, kMaxRounds = 4;
constexpr int kMaxPositions = 256, kPlanarThreads = 512;

// Units of under 8 bytes need more loads on their way, and gain from small blocks that overlap.
template <typename Unit>
constexpr bool kNarrow = sizeof(Unit) < 8;
template <typename Unit>
constexpr int kUnroll = kNarrow<Unit> ? 8 : 4;  // Loads that a thread starts before it stores any.
template <typename Unit>
constexpr int kThreads = kNarrow<Unit> ? 256 : 1024;

// A store that the L2 cache gives up first, which keeps what is still to be read there.
template <typename Value>
__device__ __forceinline__ void stream_out(Value* to, Value value) {
  using Narrow = std::conditional_t<sizeof(Value) == 2, uint16_t, uint32_t>;
  using Wide = std::conditional_t<sizeof(Value) == 8, uint2, uint4>;
  using Bits = std::conditional_t<kNarrow<Value>, Narrow, Wide>;
  __stcs(reinterpret_cast<Bits*>(to), bit_cast<Bits>(value));
}

// Turns an index over all images into its image and the corner of a window. It counts every
// `run`-th position of a row.
struct Positions {
  Radix axes[3];

  Positions(const Window& w, int run)
      : axes{Radix(w.output[0]), Radix(w.output[1]), Radix(w.output[2] / run)} {}

  __device__ __forceinline__ Corner take(const Window& w, int run, int64_t& index) const {
    const int x = axes[2].take(index), y = axes[1].take(index), z = axes[0].take(index);
    return w.corner(z, y, x * run);
  }
};

// A thread owns V neighbouring positions of a plane, and goes through the taps. With more planes
// for a thread, the stores would scatter over more pages of memory, which measured slower.
template <typename Unit, int V>
__global__ void planar_kernel(const __grid_constant__ Problem p,
                              const __grid_constant__ Positions positions,
                              const Unit* __restrict__ image,
                              Vector<Unit, V>* __restrict__ columns) {
  const Window& w = p.window;
  int64_t plane = thread_index();
  const Corner corner = positions.take(w, V, plane);
  if (plane >= p.images) return;
  const int64_t step = w.output_plane() / V;
  image += plane * w.input_plane();
  columns += thread_index() + plane * step * (w.taps() - 1);
  for (int i = 0; i < w.size[0]; ++i) {
    for (int j = 0; j < w.size[1]; ++j) {
      const int z = corner.z + i * w.dilation[0], y = corner.y + j * w.dilation[1];
      const bool row_inside = w.within(0, z) && w.within(1, y);
      const Unit* row = image + w.flat({z, y, 0});
#pragma unroll 1
      for (int k = 0; k < w.size[2]; ++k, columns += step) {
        Vector<Unit, V> values;
#pragma unroll
        for (int v = 0; v < V; ++v) {
          const int x = corner.x + k * w.dilation[2] + v * w.stride[2];
          values.at[v] = row_inside && w.within(2, x) ? row[x] : Unit{};
        }
        stream_out(columns, values);
      }
    }
  }
}

template <typename Unit, int V = 8 / sizeof(Unit)>
void planar(const Problem& p, const Unit* image, Unit* columns, cudaStream_t stream) {
  if constexpr (V > 1) {
    if (p.window.output[2] % V || !aligned_to(V * sizeof(Unit), columns)) {
      return planar<Unit, V / 2>(p, image, columns, stream);
    }
  }
  const int64_t blocks = ceil_div(p.images * p.window.output_plane() / V, kPlanarThreads);
  launch(planar_kernel<Unit, V>, blocks, kPlanarThreads, 0, stream, p, Positions(p.window, V),
         image, reinterpret_cast<Vector<Unit, V>*>(columns));
}

// With channels last, each position has a row of `length` units. A block owns `count` rows, or one
// of `parts` parts of each. It has `row_threads` threads for each of `height` rows at a time.
struct Share {
  int units, length, parts, row_threads, height, count;
  int64_t rows;

  Share(const Problem& p, int units, int threads, int unroll)
      : units(units), length(p.window.taps() * units) {
    parts = ceil_div(length, kMaxRowThreads);
    row_threads = parts == 1 ? length : ceil_div(length, int64_t{parts} * kWarp) * kWarp;
    height = std::min(threads / row_threads, kMaxPositions / unroll);
    rows = p.images * p.window.output_plane();
    const int step = height * unroll, most = std::min(kMaxRounds, kMaxPositions / step);
    count = step * std::clamp<int64_t>(rows * parts / step / (16 * multiprocessors()), 1, most);
  }
};

enum class Route {
  kDirect,
  kStaged,  // Narrow units pass through shared memory, and leave it as aligned packs.
  kBack     // From the columns to the image.
};

// A thread owns one place in the rows, so its tap and channel are fixed.
template <typename Unit, Route kRoute>
__global__ void __launch_bounds__(kThreads<Unit>)
    rows_kernel(const __grid_constant__ Problem p, const __grid_constant__ Positions positions,
                const __grid_constant__ Share s, const Unit* __restrict__ from,
                Unit* __restrict__ to) {
  auto* corners = shared_memory<int4>();
  auto* origins = reinterpret_cast<int64_t*>(corners + s.count);
  auto* stage = reinterpret_cast<Unit*>(origins + s.count);
  const Window& w = p.window;
  // Columns that were just written have their end in the L2 cache.
  unsigned tile = kRoute == Route::kBack ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const int64_t place =
      int64_t{take_digit(tile, s.parts)} * s.row_threads + threadIdx.x % s.row_threads;
  const int64_t first = int64_t{tile} * s.count;
  const int count = min(s.rows - first, int64_t{s.count});
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    int64_t index = first + i;
    const Corner corner = positions.take(w, 1, index);
    corners[i] = {corner.z, corner.y, corner.x, 0};
    origins[i] = (index * w.input_plane() + w.flat(corner)) * s.units;
  }
  __syncthreads();
  if (place >= s.length) return;

  const Corner tap = w.shift(int(place) / s.units);
  const int64_t in_image = w.flat(tap) * s.units + int(place) % s.units;
  const int64_t in_columns = first * s.length + place;
  const auto inside = [&](int i) {
    const int4 at = corners[i];
    return w.within(0, at.x + tap.z) & w.within(1, at.y + tap.y) & w.within(2, at.z + tap.x);
  };
  const Unit* source = from + (kRoute == Route::kBack ? in_columns : in_image);
  Unit* target = to + (kRoute == Route::kBack ? in_image : in_columns);
  for (int start = threadIdx.x / s.row_threads; start < count; start += kUnroll<Unit> * s.height) {
    Unit values[kUnroll<Unit>];
#pragma unroll
    for (int n = 0; n < kUnroll<Unit>; ++n) {
      const int i = min(start + n * s.height, count - 1);
      values[n] = kRoute == Route::kBack ? source[int64_t{i} * s.length]
                  : inside(i)            ? source[origins[i]]
                                         : Unit{};
    }
#pragma unroll
    for (int n = 0; n < kUnroll<Unit>; ++n) {
      const int i = start + n * s.height;
      if (i >= count) break;
      if constexpr (kRoute == Route::kBack) {
        if (inside(i)) stream_out(target + origins[i], values[n]);
      } else if constexpr (kRoute == Route::kStaged) {
        stage[i * s.length + int(place)] = values[n];
      } else {
        stream_out(target + int64_t{i} * s.length, values[n]);
      }
    }
  }
  if constexpr (kRoute == Route::kStaged) {
    __syncthreads();
    to += first * s.length;
    const int total = count * s.length, packs = total / kPack<Unit>;
    for (int i = threadIdx.x; i < packs; i += blockDim.x) {
      stream_out(reinterpret_cast<uint4*>(to) + i, reinterpret_cast<uint4*>(stage)[i]);
    }
    if (const int i = packs * kPack<Unit> + threadIdx.x; i < total) to[i] = stage[i];
  }
}

template <typename Unit>
void run(const Problem& p, int64_t pixel_bytes, bool back, const void* source, void* target,
         cudaStream_t stream) {
  const auto* from = static_cast<const Unit*>(source);
  auto* to = static_cast<Unit*>(target);
  if constexpr (sizeof(Unit) < 16) {
    if (p.planar) return planar(p, from, to, stream);
  }
  const Share s(p, pixel_bytes / sizeof(Unit), kThreads<Unit>, kUnroll<Unit>);
  auto kernel = back ? rows_kernel<Unit, Route::kBack> : rows_kernel<Unit, Route::kDirect>;
  size_t row_bytes = sizeof(int4) + sizeof(int64_t);
  if constexpr (kNarrow<Unit>) {
    if (!back && s.parts == 1 && aligned_to(16, to)) {
      kernel = rows_kernel<Unit, Route::kStaged>, row_bytes += s.length * sizeof(Unit);
    }
  }
  launch(kernel, ceil_div(s.rows, s.count) * s.parts, s.row_threads * s.height, s.count * row_bytes,
         stream, p, Positions(p.window, 1), s, from, to);
}

// In the widest units that a pixel is made of, and that both arrays are aligned to.
void move(const Problem& p, int value_bytes, bool back, const void* from, void* to,
          cudaStream_t stream) {
  const int64_t bytes = int64_t{p.channels} * value_bytes;
  const auto suits = [&](int unit) { return bytes % unit == 0 && aligned_to(unit, from, to); };
  const auto widest = suits(16)  ? run<uint4>
                      : suits(8) ? run<uint64_t>
                      : suits(4) ? run<uint32_t>
                                 : run<uint16_t>;
  widest(p, bytes, back, from, to, stream);
}

}  // namespace

void im2col(const Problem& problem, int value_bytes, const void* image, void* columns,
            cudaStream_t stream) {
  move(simplified(problem), value_bytes, false, image, columns, stream);
}

void move_back(const Problem& problem, int value_bytes, const void* columns, void* image,
               cudaStream_t stream) {
  move(problem, value_bytes, true, columns, image, stream);
}

}  // namespace jax_ops::columns
