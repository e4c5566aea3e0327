// A tile of (outer, classes, inner) in shared memory, and a thread's share of one of its rows.
//
// A tile is a few runs of consecutive elements. Each lies in shared memory at the same offset from
// a 16-byte boundary as in the array. So whole packs move whatever the shape, and only the stores
// at the two ends of a run are narrower.
#pragma once

#include "common/floats.cuh"
#include "common/launch.cuh"
#include "common/shared.cuh"
#include "losses/losses.h"

namespace jax_ops::losses {

// What follows from a tiling for elements of one size.
struct Layout : Tiling {
  enum Runs { kOne, kPerSlab, kPerClass } runs;
  int parts;
  int64_t columns, tiles;  // Tiles along the inner axis, and in all, not counting parts.
  int64_t stride;          // From one run to the next in the array,
  int pitch;               // and in shared memory.
  int packs;               // The most that a run touches.
  int size;                // Elements of shared memory for one array.
  int slab_pitch, class_pitch;
  int member_shift;  // A thread's place in its team is this bit of its index and those above.
  bool packed;       // A thread reads neighbouring classes of its row, a pack at a time.
  Divisor by_packs, by_width;

  Layout(const Tiling& tiling, int pack) : Tiling(tiling) {
    parts = ceil_div(classes, part);
    columns = ceil_div(inner, width);
    tiles = ceil_div(outer, slabs) * columns;
    int count = 1, length = slabs * part * width;
    runs = kOne, stride = 0, pitch = 0, slab_pitch = part * width, class_pitch = width;
    if (width < inner) {
      runs = kPerClass, stride = inner, count = part, length = width;
    } else if (slabs > 1 && slab_pitch % (2 * pack) == 0) {
      // Without a gap, all rows would start in the same few banks.
      runs = kPerSlab, stride = slab_pitch, count = slabs, length = slab_pitch;
    }
    const bool aligned = runs != kOne && stride % pack == 0 && length % pack == 0;
    packs = ceil_div(length, pack) + !aligned;
    if (runs == kPerClass) class_pitch = pitch = packs * pack + stride % pack;
    if (runs == kPerSlab) slab_pitch = pitch = length + pack;
    size = (ceil_div((count - 1) * pitch, pack) + packs + 1) * pack;
    member_shift = inner == 1 ? 0 : ceil_log2(threads / team);
    packed = inner == 1 && (classes % pack == 0 || classes >= 16 * pack);
    by_packs = Divisor(packs), by_width = Divisor(width);
  }

  __device__ int member() const { return threadIdx.x >> member_shift & (team - 1); }
  __device__ int teams() const { return threads >> (__ffs(team) - 1); }
  __device__ int team_index() const {
    return inner == 1 ? threadIdx.x >> (__ffs(team) - 1) : threadIdx.x & (teams() - 1);
  }
};

// A pack's worth of a row's classes: `first`, `first + step` and so on. Some may lie outside the
// tile. These read as the program's filler, and are not written.
struct Batch {
  int first, step, begin, count;

  __device__ __forceinline__ int index(int i) const { return first + i * step; }
  __device__ __forceinline__ bool holds(int i) const {
    return static_cast<unsigned>(index(i) - begin) < static_cast<unsigned>(count);
  }
};

template <typename T>
class Tile {
 public:
  using Real = Compute<T>;
  static constexpr int N = kPack<T>;

  int rows, first_class, classes;
  int64_t first_row;

  __device__ __forceinline__ Tile(const Layout& layout, unsigned tile, int part) : l_(layout) {
    const int64_t column = int64_t{take_digit(tile, l_.columns)} * l_.width;
    const int64_t slab = int64_t{tile} * l_.slabs;
    const int slabs = min(int64_t{l_.slabs}, l_.outer - slab);
    const int width = min(int64_t{l_.width}, l_.inner - column);
    first_class = part * l_.part;
    classes = min(int64_t{l_.part}, l_.classes - first_class);
    rows = slabs * width;
    first_row = slab * l_.inner + column;
    origin_ = (slab * l_.classes + first_class) * l_.inner + column;
    runs_ = l_.runs == Layout::kOne ? 1 : l_.runs == Layout::kPerSlab ? slabs : classes;
    length_ = l_.runs == Layout::kOne       ? rows * classes
              : l_.runs == Layout::kPerSlab ? width * classes
                                            : width;
  }

  // Starts to copy an array into slot `slot` of shared memory.
  __device__ __forceinline__ void fetch(const T* array, int slot) const {
    const int64_t end = l_.outer * l_.classes * l_.inner;
    for_each_pack([&](int64_t at, int cell, int) {
      copy_async_prefix(cells(slot) + cell, array + at, min(end - at, int64_t{N}) * sizeof(T));
    });
  }

  // Copies slot 0 to an array.
  __device__ __forceinline__ void flush(T* array) const {
    for_each_pack([&](int64_t at, int cell, int in_run) {
      if (in_run >= 0 && in_run + N <= length_) {
        __stcs(reinterpret_cast<uint4*>(array + at), *reinterpret_cast<uint4*>(cells(0) + cell));
        return;
      }
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (in_run + i >= 0 && in_run + i < length_) array[at + i] = cells(0)[cell + i];
      }
    });
  }

  // Where a row has its class 0 in the array.
  __device__ __forceinline__ int64_t offset(int row) const {
    const int slab = l_.by_width.quotient(row);
    return origin_ + (slab * l_.classes - first_class) * l_.inner + (row - slab * l_.width);
  }

  __device__ __forceinline__ Real read(int row, int index) const {
    return cells(0)[start(row) + (index - first_class) * l_.class_pitch];
  }

  // Calls visit(batch, values) on this thread's share of a row. `values` has a pack for each
  // slot. With kWrite, the first pack then replaces slot 0.
  template <int kSlots, bool kWrite, typename Visit>
  __device__ __forceinline__ void sweep(int row, Real filler, Visit visit) const {
    if (row >= rows) return;
    const int begin = start(row), step = l_.packed ? 1 : l_.team, apart = step * l_.class_pitch;
    const int stop = classes, advance = l_.team * N;
    for (int k = l_.packed ? l_.member() * N - begin % N : l_.member(); k < stop; k += advance) {
      const Batch batch{first_class + k, step, first_class, stop};
      const bool whole = k >= 0 && k + (N - 1) * step < stop;
      T* at = cells(0) + begin + k * l_.class_pitch;
      Real values[kSlots][N];
#pragma unroll
      for (int s = 0; s < kSlots; ++s) {
        const T* from = at + s * l_.size;
        if (whole && l_.packed) {
          load_pack(from, values[s]);
        } else if (whole) {
#pragma unroll
          for (int i = 0; i < N; ++i) values[s][i] = from[i * apart];
        } else {
#pragma unroll
          for (int i = 0; i < N; ++i) values[s][i] = batch.holds(i) ? Real(from[i * apart]) : filler;
        }
      }
      visit(batch, values);
      if constexpr (kWrite) {
        if (whole && l_.packed) {
          store_pack(at, values[0]);
        } else {
#pragma unroll
          for (int i = 0; i < N; ++i) {
            if (batch.holds(i)) at[i * apart] = T(values[0][i]);
          }
        }
      }
    }
  }

 private:
  __device__ __forceinline__ T* cells(int slot) const {
    return shared_memory<T>() + slot * l_.size;
  }
  __device__ __forceinline__ int shift() const { return origin_ & (N - 1); }
  __device__ __forceinline__ int start(int row) const {
    const int slab = l_.by_width.quotient(row);
    return shift() + slab * l_.slab_pitch + (row - slab * l_.width);
  }

  // Calls move(offset in the array, offset in shared memory, offset in the run) for aligned packs.
  template <typename Move>
  __device__ __forceinline__ void for_each_pack(Move move) const {
    if (l_.runs == Layout::kOne) {
      for (int i = threadIdx.x * N - shift(); i < length_; i += l_.threads * N) {
        move(origin_ + i, shift() + i, i);
      }
      return;
    }
    for (int i = threadIdx.x; i < runs_ * l_.packs; i += l_.threads) {
      const int run = l_.by_packs.quotient(i), first = shift() + run * l_.pitch;
      const int in_run = (i - run * l_.packs) * N - (first & (N - 1));
      if (in_run < length_) move(origin_ + run * l_.stride + in_run, first + in_run, in_run);
    }
  }

  const Layout& l_;
  int64_t origin_;
  int runs_, length_;
};

}  // namespace jax_ops::losses
