// How blocks share an array whose rows are reduced. rows.cuh runs programs on it.
//
// The array has the shape (outer, classes, inner), and a row is the classes of one outer and one
// inner index. Numbers for each row have the shape (outer, inner). Nothing here needs CUDA, so a
// test can try the limits of any card.
#pragma once

#include <algorithm>

#include "jax_ops/numbers.h"

namespace jax_ops {

constexpr int kMaxRowThreads = 256;

// What a handler knows about the rows.
struct Rows {
  int64_t outer, classes, inner;
  int timeout;    // Cycles that a part of a row waits for the others, before it does their work.
  void* scratch;  // Holds the states of split rows, and so bounds the number of their parts.
  int64_t scratch_bytes;
  bool narrows = false;  // The output of a float32 program is an array of bfloat16.
};

// `count` values for all rows, or for those at each index of the vmap axis, which is the outermost
// part of `outer`. Each row may also be an index of its own. It is null for an option that is not
// given.
template <typename T>
struct PerVmapIndex {
  const T* data;
  int64_t count, rows;  // `rows` at each index, or 0 if all share the values.

  JAX_OPS_INLINE const T* of(int64_t row) const { return rows ? data + row / rows * count : data; }
};

// What a program needs of shared memory.
struct Footprint {
  int itemsize, inputs, state_bytes;
  bool writes;  // It holds each tile until the whole row is reduced, to write a result from it.
};

// The tile of a block. It has several slabs, or outer indices, only if it has all of each.
struct Tiling : Rows {
  int slabs, part, width;    // Its extent along outer, classes and inner.
  int threads, row_threads;  // Of a block, and of a row. Both are powers of two.

  Tiling(const Rows& rows, Footprint program, int shared_limit) : Rows(rows), threads(128) {
    // About three tiles fit a multiprocessor, so that some load while others compute.
    const auto elements = [&](int bytes) {
      return std::min(bytes, shared_limit / 3) / (program.itemsize * program.inputs);
    };
    int room = elements(32 * 1024) / (classes < 64 ? 2 : 1);  // Short rows want more warps.
    const int most = room * 5 / 4;  // A larger tile is better than a split row.
    const int line = 128 / program.itemsize;
    width = std::min<int64_t>(inner, std::max(power_below(most / classes), line));
    if (inner <= most / classes) width = inner;
    if (classes * width > most && program.writes) {
      // Parts that wait for each other are larger, since each exchange has a cost.
      threads = kMaxRowThreads, room = elements(72 * 1024);
    }
    const int64_t wanted = classes * width <= room * 5 / 4 ? 1 : ceil_div(classes * width, room);
    const int64_t allowed = scratch_bytes / program.state_bytes / (outer * inner) - 1;
    const int64_t parts = std::clamp<int64_t>(allowed, 1, wanted);
    part = std::min(ceil_div(classes, 8 * parts) * 8, classes);
    slabs = width == inner && part == classes ? power_below(most / (classes * width)) : 1;
    row_threads = power_below(threads / (slabs * width));
  }

 private:
  static int power_below(int64_t n) { return 1 << std::max(ceil_log2(n + 1) - 1, 0); }
};

// Where a tile lies in shared memory: as a few runs of consecutive elements.
struct Layout : Tiling {
  enum Runs { kOne, kPerSlab, kPerClass } runs;
  int parts;
  int64_t columns, tiles;  // Tiles along the inner axis, and in all, not counting parts.
  int64_t stride;          // From one run to the next in the array,
  int pitch;               // and in shared memory.
  int packs;               // The most that a run touches.
  int size;                // Elements of shared memory for one array.
  int slab_pitch, class_pitch;
  bool aligned;   // Every run is whole packs.
  int lane_bits;  // Then two to the power of this many threads copy a run.
  int row_thread_bits;
  int rank_shift;  // A thread's rank within its row is this bit of its index and those above.
  bool packed;     // A thread reads neighbouring classes of its row, a pack at a time.
  bool ragged;     // Then some rows start within a pack.
  Divisor by_packs, by_width;
  int ahead = 0;  // How many elements before their use arrays are drawn into the L2 cache.
  int64_t shared_bytes;

  Layout(const Rows& rows, Footprint program, int shared_limit)
      : Tiling(rows, program, shared_limit) {
    const int pack = 16 / program.itemsize;
    parts = ceil_div(classes, part);
    columns = ceil_div(inner, width);
    tiles = ceil_div(outer, slabs) * columns;
    int count = 1, length = slabs * part * width;
    runs = kOne, stride = 0, pitch = 0, slab_pitch = part * width, class_pitch = width;
    if (width < inner) {
      runs = kPerClass, stride = inner, count = part, length = width;
    } else if (slabs > 1 && slab_pitch % (2 * pack) == 0 && (inner > 1 || row_threads < 8)) {
      // Without a gap, all rows would start in the same few banks.
      runs = kPerSlab, stride = slab_pitch, count = slabs, length = slab_pitch;
    }
    aligned = runs != kOne && stride % pack == 0 && length % pack == 0;
    packs = ceil_div(length, pack) + !aligned;
    if (runs == kPerClass) class_pitch = pitch = packs * pack + stride % pack;
    if (runs == kPerSlab) slab_pitch = pitch = length + pack;
    size = (ceil_div((count - 1) * pitch, pack) + packs + 1) * pack;
    lane_bits = std::min(ceil_log2(packs), ceil_log2(threads)),
    row_thread_bits = ceil_log2(row_threads);
    rank_shift = inner == 1 ? 0 : ceil_log2(threads / row_threads);
    packed = inner == 1 && (classes % pack == 0 || classes >= 16 * pack);
    ragged = packed && (classes | part) % pack != 0;
    by_packs = Divisor(packs), by_width = Divisor(width);
    const bool across_warps = row_threads > 1 && row_threads << rank_shift > kWarp;
    shared_bytes = int64_t{program.inputs} * size * program.itemsize +
                   (across_warps ? threads * program.state_bytes : 0);
  }

#ifdef __CUDACC__
  __device__ int rank_in_row() const { return threadIdx.x >> rank_shift & (row_threads - 1); }
  __device__ int rows_at_once() const { return threads >> row_thread_bits; }
  __device__ int own_row() const {
    return inner == 1 ? threadIdx.x >> row_thread_bits : threadIdx.x & (rows_at_once() - 1);
  }
#endif
};

}  // namespace jax_ops
