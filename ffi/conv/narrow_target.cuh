// The kernels that make the target of a narrow convolution.
#pragma once

#include "conv/narrow.cuh"

namespace jax_ops::conv {

constexpr int kTargetWarps = 4, kWarpRows = 64, kTargetRows = kTargetWarps * kWarpRows;

// The blocks that registers leave room for on a multiprocessor.
constexpr int target_blocks(int width) { return width == 8 ? 2 : width == 4 ? 4 : 5; }

struct TargetPlan : Product {
  int width;                     // Of a column tile, in products of 8 columns.
  int steps;                     // Over the depth of one chunk.
  int own_tiles, column_blocks;  // A block takes several column tiles only if there is one chunk.
  int stages;  // With two, a block loads the next chunk or tile while it multiplies.
  int columns_at, biases_at, shifts_at;
  bool gathers;  // The kernel of narrow_gather.cuh runs, in which a lane holds whole units.

  int64_t packed_words() const {
    return int64_t{bundles} * column_tiles * chunks * steps * width * 2 * kWarp;
  }
};

// The most neighbouring columns that a lane can store at once.
JAX_OPS_INLINE constexpr int widest_piece(int width) { return width < 4 ? 2 * width : 8; }

// The column of the i-th sum of a row in lane t of four. The packed kernel's columns are permuted
// so that a lane has runs of `piece` of them, 2 at least, and a row's four lanes store side by
// side.
JAX_OPS_INLINE constexpr int column_of(int t, int i, int piece) {
  const int run = piece < 2 ? 2 : piece, own = i & (run - 1);
  return (i - own) * 4 + t * run + own;
}

// Writes the kernel as the products' Bs, in the order in which lanes load them.
template <typename T>
__global__ void pack_kernel(const __grid_constant__ TargetPlan p, int64_t words, int piece,
                            const T* __restrict__ kernel, unsigned* __restrict__ packed) {
  if (thread_index() >= words) return;
  unsigned index = thread_index();
  const int pair = p.width > 1 ? 2 : 1, half = take_digit(index, 2);
  int product = take_digit(index, pair);
  const int lane = take_digit(index, kWarp), g = lane / 4, t = lane % 4;
  product += pair * take_digit(index, p.width / pair);
  int tap = 2 * take_digit(index, p.steps) + half;
  const int unit = take_digit(tap, p.units) + p.units * take_digit(index, p.chunks);
  int phase = take_digit(index, p.column_tiles) * p.width * 8 +
              column_of(g / 2, 2 * product + g % 2, piece);
  const Side::Entry column =
      p.target.entry(index, take(phase, p.target.per_bundle, p.target.by_bundle));
  tap = p.tiling.kernel_tap(tap, phase);

  constexpr int kCount = 4 / sizeof(T);
  const int own = p.gathers ? (unit / 4 * 4 + t) * 4 + unit % 4 : unit * 4 + t;  // In words.
  Vector<T, kCount> word;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const Side::Entry row = p.source.entry(index, own * kCount + i);
    const bool exists = tap >= 0 && row.group >= 0 && row.group == column.group;
    word.at[i] = exists ? kernel[tap * p.tap_pitch + row.offset + column.offset] : T(0.f);
  }
  packed[thread_index()] = rounded<T>(bit_cast<unsigned>(word));
}

constexpr unsigned kNoColumn = ~0u;  // As a column's coordinates.

// Stores a warp's sums in pieces of V channels. `rows` begins at the lane's first place.
template <typename T, int N, int V>
__device__ __forceinline__ void store_sums(const float4 (&sums)[4][N], const Place* rows,
                                           const Place* columns, const Frame frame, T* target) {
#pragma unroll
  for (int first = 0; first < 2 * N; first += V) {
    const Place column = columns[column_of(threadIdx.x % 4, first, V)];
    if (column.coordinates == kNoColumn) continue;
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      float values[V];
#pragma unroll
      for (int v = 0; v < V; ++v)
        values[v] = sum_at(sums[r / 2][(first + v) / 2], r % 2, (first + v) % 2);
      const Place place = rows[8 * r] + column;
      Pixel<T, V>::store(target + (frame.offset + place.offset), values, frame.holds(place));
    }
  }
}

// The places and biases of a block's columns, in shared memory. A warp's sums begin and end here.
struct ColumnTables {
  Place* places;
  float* biases;

  __device__ __forceinline__ explicit ColumnTables(const TargetPlan& p)
      : places(reinterpret_cast<Place*>(shared_memory<char>() + p.columns_at)),
        biases(reinterpret_cast<float*>(shared_memory<char>() + p.biases_at)) {}

  // They hold after the next barrier.
  __device__ __forceinline__ void fill(const TargetPlan& p, const float* bias, int bundle,
                                       int first, int count) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      int phase = first + i;
      const int own = take(phase, p.target.per_bundle, p.target.by_bundle);
      const unsigned channel = bundle * p.target.per_bundle + own;
      const bool exists = phase < p.tiling.phases && own < p.target.count(bundle);
      places[i] = exists ? p.tiling.place_of_phase(phase) + Place{channel, 0} : Place{0, kNoColumn};
      biases[i] = exists && bias ? bias[channel] : 0;
    }
  }

  template <int N>
  __device__ __forceinline__ void begin(float4 (&sums)[4][N], int first, int piece) const {
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const int column = first + column_of(threadIdx.x % 4, 2 * n, piece);
      const float2 bias = *reinterpret_cast<const float2*>(biases + column);
#pragma unroll
      for (int m = 0; m < 4; ++m) sums[m][n] = make_float4(bias.x, bias.y, bias.x, bias.y);
    }
  }

  template <typename T, int N>
  __device__ __forceinline__ void store(const float4 (&sums)[4][N], int first, int piece,
                                        const Place* rows, const Frame frame, T* target) const {
    if (N > 1 && piece > 2) {
      store_sums<T, N, widest_piece(N)>(sums, rows, places + first, frame, target);
    } else if (piece == 2) {
      store_sums<T, N, 2>(sums, rows, places + first, frame, target);
    } else {
      store_sums<T, N, 1>(sums, rows, places + first, frame, target);
    }
  }
};

// False if any of a lane's sums may need mending. A source that is not finite spoils its whole row,
// and a weight its whole column, so one of each tells.
template <int N>
__device__ __forceinline__ bool are_finite(const float4 (&sums)[4][N]) {
  float total = sums[0][0].y;
#pragma unroll
  for (int m = 0; m < 4; ++m) total += sums[m][0].x + sums[m][0].z;
#pragma unroll
  for (int n = 1; n < N; ++n) total += sums[0][n].x + sums[0][n].y;
  return isfinite(total);
}

// A warp makes 64 positions by 8 N columns at a time. The packed kernel comes through the L1 cache,
// which the warps share.
template <typename T, int N>
__global__ void __launch_bounds__(kTargetWarps* kWarp, target_blocks(N))
    make_target(const __grid_constant__ TargetPlan p, const __grid_constant__ Problem problem,
                const __grid_constant__ Arrays<T> arrays, int alignment, int piece) {
  constexpr int kPair = N > 1 ? 2 : 1, kLoads = N / kPair;
  using Bs = Vector<uint2, kPair>;
  unsigned block = blockIdx.x;
  const int first_tile = take_digit(block, p.column_blocks) * p.own_tiles,
            bundle = take_digit(block, p.bundles);
  const int own_tiles = min(p.own_tiles, p.column_tiles - first_tile);
  const int lane = threadIdx.x % kWarp, first_row = threadIdx.x / kWarp * kWarpRows;
  char* const shared = shared_memory<char>();
  const ColumnTables columns(p);
  int* const shifts = reinterpret_cast<int*>(shared + p.shifts_at);

  const Tour tour(p.tiling, block, p.tile_parts, kTargetRows);
  columns.fill(p, arrays.bias, bundle, first_tile * 8 * N, own_tiles * 8 * N);
  // An odd depth ends with a unit whose weights are 0. It repeats one, so as to read no garbage.
#pragma unroll 1
  for (int i = threadIdx.x; i < 2 * p.steps; i += blockDim.x) {
    int tap = min(i, p.tiling.taps * p.units - 1);
    const int unit = take_digit(tap, p.units);
    shifts[i] = p.tiling.shift(tap) * p.pitch + unit * kUnit;
  }
  unsigned corners[4];
#pragma unroll
  for (int m = 0; m < 4; ++m)
    corners[m] = p.tiling.corner(first_row + 16 * m + lane % 16) * p.pitch;

  float4 sums[4][N];
  const bool ahead = p.stages == 2;
  // It starts before the first chunk, so that one place in the code loads them all.
#pragma unroll 1
  for (int round = -1, chunk = p.chunks - 1, stage = 0; round < tour.rounds; stage ^= ahead) {
    const bool last = chunk == p.chunks - 1;
    const int next_round = round + last, next_chunk = last ? 0 : chunk + 1;
    const auto multiply = [&] {
      const unsigned tile = __cvta_generic_to_shared(shared + p.stages_at + stage * p.stage_bytes);
#pragma unroll 1
      for (int own = 0; own < own_tiles; ++own) {
        const int first_column = own * 8 * N;
        const int64_t index =
            int64_t{bundle * p.column_tiles + first_tile + own} * p.chunks + chunk;
        const Bs* packed =
            static_cast<const Bs*>(arrays.scratch) + index * p.steps * (kLoads * kWarp) + lane;
        Bs next[kLoads];
#pragma unroll
        for (int n = 0; n < kLoads; ++n) next[n] = packed[n * kWarp];
        if (chunk == 0) columns.begin(sums, first_column, piece);
        unsigned shift = tile + shifts[lane / 16];
#pragma unroll(N < 4 ? 4 : 2)
        for (int step = 1; step <= p.steps; ++step) {
          uint4 a[4];
#pragma unroll
          for (int m = 0; m < 4; ++m) a[m] = load_pixels<T>(corners[m] + shift);
          Bs b[kLoads];
          const int following = min(step, p.steps - 1);
          shift = tile + shifts[2 * following + lane / 16];
#pragma unroll
          for (int n = 0; n < kLoads; ++n)
            b[n] = next[n], next[n] = packed[(following * kLoads + n) * kWarp];
#pragma unroll
          for (int i = 0; i < 4 * N; ++i) {
            add_product<T>(sums[i / N][i % N], a[i / N], b[i % N / kPair].at[i % kPair]);
          }
        }
        if (!last) continue;
        if (!are_finite(sums)) tour.spoiled() = true;
        columns.store(sums, first_column, piece, tour.places(kTarget) + first_row + lane / 4,
                      tour.frame(kTarget, round), arrays.target);
      }
    };
    if (last) tour.look_ahead(round);
    // With one stage the products come before the next load, and with two after it.
#pragma unroll 1
    for (int turn = 0; turn < 2; ++turn) {
      if (turn == 0 || !ahead) {
        await_copies();
        __syncthreads();
      }
      if (turn == ahead) {
        if (round >= 0 && first_row < p.tiling.positions) multiply();
      } else if (next_round < tour.rounds) {
        p.load_source(shared + p.stages_at + (stage ^ ahead) * p.stage_bytes, tour, next_round,
                      arrays.source, alignment, bundle, next_chunk);
      }
    }
    round = next_round, chunk = next_chunk;
  }
  tour.mend(problem, arrays,
            {first_tile * 8 * N, own_tiles * 8 * N, p.target.per_bundle,
             bundle * p.target.per_bundle, p.target.count(bundle)});
}

}  // namespace jax_ops::conv
