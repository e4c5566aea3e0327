// A tile of (outer, classes, inner) in shared memory, and a thread's share of one of its rows.
//
// A tile is a few runs of consecutive elements. Each lies in shared memory at the same offset from
// a 16-byte boundary as in an aligned array. So whole packs move whatever the shape, and only the
// stores at the two ends of a run are narrower.
#pragma once

#include "common/floats.cuh"
#include "common/shared.cuh"
#include "common/tiling.h"
#include "jax_ops/launch.cuh"

namespace jax_ops {

// A pack's worth of a row's classes: `first`, `first + step` and so on. Some may lie outside the
// tile. These read as the program's filler, and are not written.
struct Fragment {
  int first, step, begin, count;

  __device__ __forceinline__ int index(int i) const { return first + i * step; }
  __device__ __forceinline__ bool holds(int i) const {
    return static_cast<unsigned>(index(i) - begin) < static_cast<unsigned>(count);
  }

  // These classes of an array in global memory, where they lie `pitch` apart. Others give 0.
  template <typename U, typename Value, int N>
  __device__ __forceinline__ void gather(const U* row, int64_t pitch, Value (&values)[N]) const {
    using Pack = Vector<U, N>;
    if (step == 1 && pitch == 1 && holds(0) && holds(N - 1) &&
        aligned_to(alignof(Pack), row + first)) {
      const Pack pack = *reinterpret_cast<const Pack*>(row + first);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = pack.at[i];
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = holds(i) ? Value(row[index(i) * pitch]) : Value();
    }
  }
};

// Copies runs between shared memory and an array that starts off a 16-byte boundary, such as a
// slice. The array still moves in whole packs, and shared memory takes their elements one by one.
// It is out of line, so that it costs the kernels of aligned arrays no registers.
template <bool kStore, typename T>
__device__ __noinline__ void copy_unaligned(T* array, SharedPointer<T> cells, int runs, int length,
                                            int64_t stride, int pitch) {
  constexpr int N = kPack<T>, kUnroll = 4;
  const unsigned packs = length / N + 2, count = runs * packs;
#pragma unroll 1
  for (unsigned first = threadIdx.x; first < count; first += kUnroll * blockDim.x) {
    Vector<T, N> values[kUnroll];
    int cell[kUnroll];  // Of a whole pack, or -1.
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      cell[u] = -1;
      const unsigned pack = first + u * blockDim.x, run = pack / packs;
      if (pack >= count) continue;
      T* const start = array + run * stride;
      const int at = (pack - run * packs) * N - reinterpret_cast<uintptr_t>(start) % 16 / sizeof(T);
      if (at < 0 || at + N > length) {
#pragma unroll 1
        for (int i = max(at, 0); i < min(at + N, length); ++i) {
          kStore ? start[i] = cells[run * pitch + i] : cells[run * pitch + i] = start[i];
        }
      } else if constexpr (kStore) {
        for (int i = 0; i < N; ++i) values[u].at[i] = cells[run * pitch + at + i];
        __stcs(reinterpret_cast<uint4*>(start + at), bit_cast<uint4>(values[u]));
      } else {
        values[u] = bit_cast<Vector<T, N>>(__ldg(reinterpret_cast<const uint4*>(start + at)));
        cell[u] = run * pitch + at;
      }
    }
#pragma unroll
    for (int i = 0; i < kUnroll * N; ++i) {
      if (cell[i / N] >= 0) cells[cell[i / N] + i % N] = values[i / N].at[i % N];
    }
  }
}

template <typename T>
class Tile {
 public:
  using Real = Compute<T>;
  static constexpr int N = kPack<T>;

  int index, rows, first_class, classes;
  int64_t first_row;

  __device__ __forceinline__ Tile(const Layout& layout, unsigned tile, int part)
      : index(part), layout_(&layout) {
    const int64_t column =
        layout_->columns == 1 ? 0 : int64_t{take_digit(tile, layout_->columns)} * layout_->width;
    const int64_t slab = int64_t{tile} * layout_->slabs;
    const int slabs = min(int64_t{layout_->slabs}, layout_->outer - slab);
    const int width = min(int64_t{layout_->width}, layout_->inner - column);
    first_class = part * layout_->part;
    classes = min(int64_t{layout_->part}, layout_->classes - first_class);
    rows = slabs * width;
    first_row = slab * layout_->inner + column;
    origin_ = (slab * layout_->classes + first_class) * layout_->inner + column;
    runs_ = layout_->runs == Layout::kOne ? 1 : layout_->runs == Layout::kPerSlab ? slabs : classes;
    length_ = layout_->runs == Layout::kOne       ? rows * classes
              : layout_->runs == Layout::kPerSlab ? width * classes
                                                  : width;
  }

  // Starts to copy an array into slot `slot` of shared memory.
  __device__ __forceinline__ void fetch(const T* array, int slot) const {
    if (!aligned_to(16, array)) return move_unaligned<false>(const_cast<T*>(array), slot);
    const auto copy = [](const T* at, T* cell) {
      copy_async(reinterpret_cast<uint4*>(cell), reinterpret_cast<const uint4*>(at));
    };
    for_each_pack(array, cells(slot), copy, [&](const T* at, T* cell, int) {
      const int64_t left = array + layout_->outer * layout_->classes * layout_->inner - at;
      if (left >= N) return copy(at, cell);
#pragma unroll 1
      for (int i = 0; i < left; ++i) cell[i] = at[i];
    });
  }

  // Draws a later block's tile into the L2 cache. Memory then stays busy while blocks compute or
  // wait, and their own copies take a short and even time.
  __device__ __forceinline__ void prefetch(const T* array) const {
    const Layout& l = *layout_;
    const int64_t first = origin_ + l.ahead;
    if (l.ahead == 0 || l.runs != Layout::kOne || first + length_ > l.outer * l.classes * l.inner)
      return;
    constexpr int kLine = 128 / sizeof(T);
    for (int i = threadIdx.x * kLine; i < length_; i += l.threads * kLine) {
      prefetch_line(array + first + i);
    }
  }

  // Copies slot 0 to an array, after all threads' sweeps.
  __device__ __forceinline__ void flush(T* array) const {
    __syncthreads();
    if (!aligned_to(16, array)) return move_unaligned<true>(array, 0);
    for_each_pack(
        array, cells(0),
        [&](T* at, T* cell) {
          __stcs(reinterpret_cast<uint4*>(at), *reinterpret_cast<uint4*>(cell));
        },
        [&](T* at, T* cell, int in_run) { store_edge(at, cell, in_run); });
  }

  // The same, rounding float32 to bfloat16.
  __device__ __forceinline__ void flush_narrowed(__nv_bfloat16* array) const {
    using Narrow = __nv_bfloat16;
    static_assert(std::is_same_v<T, float>);
    __syncthreads();
    const bool aligned = aligned_to(8, array);
    for_each_pack(
        array, cells(0),
        [&](Narrow* at, T* cell) {
          const auto wide = *reinterpret_cast<Vector<T, N>*>(cell);
          Vector<Narrow, N> narrow;
#pragma unroll
          for (int i = 0; i < N; ++i) narrow.at[i] = Narrow(wide.at[i]);
          if (aligned) return __stcs(reinterpret_cast<uint2*>(at), bit_cast<uint2>(narrow));
#pragma unroll
          for (int i = 0; i < N; ++i) at[i] = narrow.at[i];
        },
        [&](Narrow* at, T* cell, int in_run) { store_edge(at, cell, in_run); });
  }

  // Where a row has its class 0 in the array.
  __device__ __forceinline__ int64_t offset(int row) const {
    const int slab = layout_->by_width.quotient(row);
    return origin_ + (slab * layout_->classes - first_class) * layout_->inner +
           (row - slab * layout_->width);
  }

  __device__ __forceinline__ Real read(int row, int index) const {
    return cells(0)[start(row) + (index - first_class) * layout_->class_pitch];
  }

  // Calls visit(fragment, values) on this thread's share of a row. `values` has a pack for each
  // slot, with `filler` for classes from `limit` on. With kWrite, the first pack then replaces slot
  // 0.
  template <int kSlots, bool kWrite, typename Visit>
  __device__ __forceinline__ void sweep(int row, int limit, Real filler, Visit visit) const {
    if (row >= rows) return;
    const int begin = start(row), step = layout_->packed ? 1 : layout_->row_threads,
              advance = layout_->row_threads * N;
    const int apart = step * layout_->class_pitch * sizeof(T),
              slot_bytes = layout_->size * sizeof(T);
    const int readable = max(min(limit, first_class + classes), first_class) - first_class;
    const int last_whole = readable - 1 - (N - 1) * step;
    int k =
        layout_->packed ? layout_->rank_in_row() * N - (begin & (N - 1)) : layout_->rank_in_row();
    SharedPointer<T> at(cells(0) + begin + k * layout_->class_pitch);

    const auto take = [&](auto packed, auto whole) {
      const Fragment fragment{first_class + k, packed ? 1 : step, first_class, classes};
      Real values[kSlots][N];
#pragma unroll
      for (int s = 0; s < kSlots; ++s) {
        if constexpr (packed) {
          load_pack(&at.at_byte(s * slot_bytes), values[s]);
        } else {
#pragma unroll
          for (int i = 0; i < N; ++i) {
            const bool inside = whole || static_cast<unsigned>(k + i * step) < readable;
            values[s][i] = inside ? Real(at.at_byte(s * slot_bytes + i * apart)) : filler;
          }
        }
      }
      visit(fragment, values);
      if constexpr (kWrite && packed) {
        store_pack(&at[0], values[0]);
      } else if constexpr (kWrite) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          if (whole || fragment.holds(i)) at.at_byte(i * apart) = T(values[0][i]);
        }
      }
      k += advance, at.address += advance * layout_->class_pitch * sizeof(T);
    };
    constexpr std::true_type yes;
    constexpr std::false_type no;
    // A pack that starts before the row has a round of its own. Otherwise its thread would go
    // through the row alone, after the rest of its warp.
#pragma unroll 1
    for (bool head = layout_->ragged; k < classes; head = false) {
      if (!head && layout_->packed) {
#pragma unroll 1
        while (k <= last_whole) take(yes, yes);
      } else if (!head) {
#pragma unroll 1
        while (k <= last_whole) take(no, yes);
      }
      if (k < (head ? 0 : classes)) take(no, no);
    }
  }

 private:
  __device__ __forceinline__ T* cells(int slot) const {
    return shared_memory<T>() + slot * layout_->size;
  }
  __device__ __forceinline__ int shift() const { return origin_ & (N - 1); }
  __device__ __forceinline__ int start(int row) const {
    const int slab = layout_->by_width.quotient(row);
    return shift() + slab * layout_->slab_pitch + (row - slab * layout_->width);
  }

  // Stores the part of a pack that lies within its run.
  template <typename Stored>
  __device__ __forceinline__ void store_edge(Stored* at, const T* cell, int in_run) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (in_run + i >= 0 && in_run + i < length_) at[i] = Stored(cell[i]);
    }
  }

  template <bool kStore>
  __device__ __forceinline__ void move_unaligned(T* array, int slot) const {
    copy_unaligned<kStore>(array + origin_, SharedPointer<T>(cells(slot) + shift()), runs_, length_,
                           layout_->stride, layout_->pitch);
  }

  // Calls whole(pack in the array, pack in shared memory) for the packs within the runs, and
  // edge(the same, the pack's offset in its run) for those that stick out.
  template <typename Pointer, typename Whole, typename Edge>
  __device__ __forceinline__ void for_each_pack(Pointer array, T* cells, Whole whole,
                                                Edge edge) const {
    array += origin_, cells += shift();
    const auto series = [&](int64_t at, int cell, int64_t step, int cell_step, int index, int stop,
                            int index_step) {
      Pointer from = array + at;
      SharedPointer<T> to(cells + cell);
#pragma unroll 2
      for (; index < stop; index += index_step, from += step, to.address += cell_step * sizeof(T)) {
        whole(from, &to[0]);
      }
    };
    if (layout_->runs == Layout::kOne) {
      const int head = -shift() & (N - 1), tail = length_ - ((length_ + shift()) & (N - 1));
      const int first = head + threadIdx.x * N, step = layout_->threads * N;
      series(first, first, step, step, first, tail, step);
      const int end = threadIdx.x == 0 ? -shift() : tail;
      if (threadIdx.x == 0 ? head > 0 : threadIdx.x == 1 && head <= tail && tail < length_) {
        edge(array + end, cells + end, end);
      }
    } else if (layout_->aligned) {
      const int run = threadIdx.x >> layout_->lane_bits,
                step = layout_->threads >> layout_->lane_bits;
#pragma unroll 1
      for (int i = (threadIdx.x - (run << layout_->lane_bits)) * N; i < length_;
           i += N << layout_->lane_bits) {
        series(run * layout_->stride + i, run * layout_->pitch + i, step * layout_->stride,
               step * layout_->pitch, run, runs_, step);
      }
    } else {
#pragma unroll 1
      for (int pack = threadIdx.x; pack < runs_ * layout_->packs; pack += layout_->threads) {
        const int run = layout_->by_packs.quotient(pack), first = run * layout_->pitch;
        const int i = (pack - run * layout_->packs) * N - ((shift() + first) & (N - 1));
        if (i >= 0 && i + N <= length_) {
          whole(array + run * layout_->stride + i, cells + first + i);
        } else if (i < length_) {
          edge(array + run * layout_->stride + i, cells + first + i, i);
        }
      }
    }
  }

  const Layout* layout_;
  int64_t origin_;
  int runs_, length_;
};

}  // namespace jax_ops
