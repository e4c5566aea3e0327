// The kernel that makes the target of a narrow convolution without a tile of the source.
//
// With a stride, a tile fills shared memory before it has enough positions. Here the kernel array
// stays in shared memory instead. For each tap, a lane loads its part of the products' As straight
// into registers, and the caches serve what windows share. Without a stride this is no faster than
// a tile.
//
// On an H100 a turn of all warps takes about 0.9 µs, twice the time of its products. That holds
// whether the source comes from memory or from the L2 cache, and with fewer instructions for its
// addresses too.
#pragma once

#include "conv/narrow_target.cuh"

namespace jax_ops::conv {

constexpr int kGatherWarps = 8, kGatherWidth = 8;
constexpr int kQuad = 4;  // The units of a row that its four lanes load at once: two steps.
constexpr int kTurnUnits = kGatherWidth * kWarp;  // Those of the packed kernel for such a load.
constexpr int kMostTurns = 48;

// One load of a warp's rows, and its products. A column tile has none for taps that it lacks.
struct Turn {
  Place shift;  // From a position's first tap and channel.
  int packed;   // The index of its weights in the packed kernel.
  short column_tile;
  bool first, last;  // Of that tile.
};

// A tile of its tiling is one warp's positions.
struct GatherPlan : TargetPlan {
  int count;
  Turn turns[kMostTurns];
};

template <typename T>
__global__ void __launch_bounds__(kGatherWarps* kWarp, 1)
    gather_target(const __grid_constant__ GatherPlan p, const __grid_constant__ Problem problem,
                  const __grid_constant__ Arrays<T> arrays, int piece) {
  constexpr int N = kGatherWidth;
  const Tiling& tiling = p.tiling;
  const int lane = threadIdx.x % kWarp, step = gridDim.x * kGatherWarps;
  const unsigned tiles = tiling.tiles;
  Place* const places = shared_memory<Place>();  // Of a tile's positions, for each `Role`.
  uint4* const weights = reinterpret_cast<uint4*>(shared_memory<char>() + p.stages_at);
  const ColumnTables columns(p);

#pragma unroll 1
  for (int turn = 0; turn < p.count; ++turn) {
    static_assert(kTurnUnits == kGatherWarps * kWarp);
    const uint4* packed = static_cast<const uint4*>(arrays.scratch) + threadIdx.x;
    copy_async(weights + turn * kTurnUnits + threadIdx.x,
               packed + p.turns[turn].packed * kTurnUnits);
  }
  columns.fill(p, arrays.bias, 0, 0, p.column_tiles * 8 * N);
  if (threadIdx.x < 2 * kWarpRows) {
    places[threadIdx.x] =
        tiling.place_of_position(threadIdx.x % kWarpRows, Role(threadIdx.x / kWarpRows));
  }
  __syncthreads();

  uint4 next[8];
  Frame frame;
  const SharedPointer<Place> rows(places + lane / 4);
  const T* source = arrays.source + lane % 4 * kPack<T>;
  asm("" : "+l"(source));  // Or the compiler would add up its parts again for each row.
  __builtin_assume(__isGlobal(source));
  const auto fetch = [&](unsigned tile, int turn) {
    if (turn == 0) frame = tiling.frame(kSource, min(tile, tiles - 1));
    const Frame moved = frame.moved(p.turns[turn].shift);
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      const Place row = rows[8 * r];
      const auto* from = reinterpret_cast<const uint4*>(source + (moved.offset + row.offset));
      next[r] = moved.holds(row) ? __ldg(from) : uint4{};
    }
  };
  unsigned tile = blockIdx.x + __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0) * gridDim.x;
  fetch(tile, 0);
  await_copies();
  __syncthreads();

  float4 sums[4][N];
  bool spoiled = false;
#pragma unroll 1
  for (int index = 0; tile < tiles;) {
    const Turn& turn = p.turns[index];
    const int own_tile = tile;
    const uint4* const bs = weights + index * kTurnUnits + lane;
    uint4 a[2][4];
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      const uint4 top = rounded<T>(next[2 * m]), bottom = rounded<T>(next[2 * m + 1]);
      a[0][m] = {top.x, bottom.x, top.y, bottom.y}, a[1][m] = {top.z, bottom.z, top.w, bottom.w};
    }
    if (++index == p.count) index = 0, tile += step;
    fetch(tile, index);

    const int first_column = turn.column_tile * 8 * N;
    if (turn.first) columns.begin(sums, first_column, piece);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const uint4 b = bs[i * kWarp];
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        add_product<T>(sums[m][2 * i % N], a[2 * i / N][m], {b.x, b.y});
        add_product<T>(sums[m][2 * i % N + 1], a[2 * i / N][m], {b.z, b.w});
      }
    }
    if (!turn.last) continue;
    spoiled |= !are_finite(sums);
    columns.store(sums, first_column, piece, places + kWarpRows + lane / 4,
                  tiling.frame(kTarget, own_tile), arrays.target);
  }
  if (!__syncthreads_or(spoiled)) return;
  const int channels = p.target.channels;
  mend_tiles(tiling, problem, arrays, blockIdx.x, gridDim.x,
             {0, p.column_tiles * 8 * N, channels, 0, channels});
}

}  // namespace jax_ops::conv
