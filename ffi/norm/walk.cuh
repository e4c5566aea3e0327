// A thread's way through its tile, and the copies of its packs. plan.h has the terms.
#pragma once

#include "common/floats.cuh"
#include "common/shared.cuh"
#include "jax_ops/launch.cuh"
#include "norm/plan.h"

namespace jax_ops::norm {

// The loops of a kernel that one launch runs.
enum class Loops { kBoth, kFirst, kSecond };

// What a kernel needs of its task and plan.
struct Grid : Plan {
  bool planar;
  Loops loops = Loops::kBoth;
  int groups, lanes, columns, copies, slices, tiles, rows, steps, rounds, table;
  int height, advance;   // The rows of a warp, and those of one step of a tile's blocks.
  int kept;              // The first steps, which have slots of their own. The others share a ring.
  int64_t size, stride;  // The values of an instance, and of an outer row.
  int packs, length;     // Those of a column in one outer row, and their values.
  unsigned gap;          // The packs of other columns in an outer row.
  double share;          // That of one value in its group's mean.
  int sharing_bits[2];   // The log of how many threads merge a channel's parts, and a group's.
  Divisor by_packs, by_channels, by_group, by_together, by_slices, by_fast;

  Grid(const Task& task, const Plan& plan)
      : Plan(plan),
        planar(task.planar()),
        groups(task.groups()),
        lanes(task.lanes()),
        columns(task.columns()),
        copies(task.copies()),
        slices(plan.slices(task)),
        tiles(plan.tiles(task)),
        rows(task.rows()),
        steps(plan.steps(task)),
        rounds(plan.rounds(task)),
        table(plan.table_bytes(task)),
        height(warp_rows()),
        advance(bands * warps * height),
        kept(std::max(slots - kRing, 0)),
        size(task.outer * task.channels * task.inner),
        stride(int64_t{task.channels} * task.inner * copies),
        packs(planar ? ceil_div(task.inner, task.pack) : 1),
        length(planar ? task.inner : task.pack),
        gap(stride / task.pack - packs),
        share(1 / (double(task.outer) * task.inner * task.group)),
        sharing_bits{sharing(1), sharing(task.group)},
        by_packs(packs),
        by_channels(task.channels),
        by_group(task.group),
        by_together(together),
        by_slices(slices),
        by_fast(planar ? height : width) {}

 private:
  // As many as the block has, but no more than there are parts.
  int sharing(int members) const {
    const int sets = ceil_div(width * lanes, members);
    const int64_t parts = int64_t{members} * copies * bands;
    return std::max(std::min({ceil_log2(threads()) - ceil_log2(sets), ceil_log2(parts), 5}), 0);
  }
};

// A block's tile in one round. Its channels count on through the copies of a row.
struct Tile {
  int instance, band;
  int column, first, count;  // Its first column, its first channel, and how many channels.
  bool exists;

  __device__ __forceinline__ Tile(const Grid& g, int round) {
    band = g.by_together.quotient(blockIdx.x);
    const int index = blockIdx.x + (round - band) * int(g.together);
    instance = g.by_slices.quotient(index), exists = index < g.tiles;
    column = (index - instance * g.slices) * g.width;
    first = column * g.lanes, count = min(g.width, g.columns - column) * g.lanes;
  }

  __device__ __forceinline__ int64_t start(const Grid& g) const {
    return instance * g.size + int64_t{column} * g.length;
  }
};

// A thread's place in its warp.
struct Lane {
  int column, row;
  bool works;

  __device__ __forceinline__ Lane(const Grid& g, const Tile& tile) {
    // Neighbouring lanes take neighbouring packs.
    const int lane = threadIdx.x % kWarp, slow = g.by_fast.quotient(lane);
    column = g.planar ? slow : lane - slow * g.width;
    row = g.planar ? lane - slow * g.height : slow;
    works = row < g.height && column * g.lanes < tile.count;
    column = works ? column : 0, row = works ? row : kWarp;
  }
};

// The values of one step. Usually they are a whole, aligned pack in every array, among fewer than
// 2**32: a *regular* problem. Its kernels are compiled apart, since the tests that the others need
// take more instructions than the arithmetic.
template <typename T, bool kRegular>
struct Place {
  std::conditional_t<kRegular, unsigned, int64_t>
      index;  // In packs if regular, and else in values.
  int count;

  __device__ __forceinline__ bool is_partial() const { return !kRegular && count < kPack<T>; }
  __device__ __forceinline__ uint64_t pack() const {
    return kRegular ? index : uint64_t(index) / kPack<T>;
  }
  template <typename U>
  __device__ __forceinline__ U* in(U* array) const {
    return array + (kRegular ? pack() * kPack<T> : index);
  }
  __device__ __forceinline__ bool is_one_access(const T* address) const {
    return kRegular || (count == kPack<T> && aligned_to(16, address));
  }
};

template <typename T, bool kRegular>
class Walk : public Lane {
 public:
  static constexpr int N = kPack<T>;

  __device__ __forceinline__ Walk(const Grid& g, const Tile& tile) : Lane(g, tile), g_(g) {
    first_row_ = works ? (tile.band * g.warps + threadIdx.x / kWarp) * g.height + row : g.rows;
    start_ = (tile.start(g) + int64_t{column} * g.length) / (kRegular ? N : 1);
    end_ = (tile.instance + 1) * g.size;
  }

  __device__ __forceinline__ Place<T, kRegular> at(int step) const {
    const unsigned own = first_row_ + unsigned(step) * g_.advance;
    const unsigned outer = g_.by_packs.quotient(own);
    if constexpr (kRegular) {
      return {unsigned(start_) + own + outer * g_.gap, own < g_.rows ? N : 0};
    } else {
      const int within = (own - outer * g_.packs) * N;
      const int64_t index = start_ + outer * g_.stride + within;
      const bool there = own < g_.rows && index < end_;
      return {index, there ? int(min(end_ - index, int64_t{min(g_.length - within, N)})) : 0};
    }
  }

 private:
  const Grid& g_;
  unsigned first_row_;
  int64_t start_, end_;
};

// A thread's own slots in shared memory for one array. No barrier guards them.
template <typename T>
class Stream {
 public:
  static constexpr int N = kPack<T>;

  // `before` counts the slots of other arrays.
  __device__ __forceinline__ Stream(const Grid& g, const T* array, int before, int kept)
      : array_(array),
        kept_(kept),
        slots_(shared_memory<uint4>() + g.table / 16 + before * blockDim.x + threadIdx.x) {}

  // Starts to copy a step's values, of which it must have some. Missing ones are 0.
  template <bool kRegular>
  __device__ __forceinline__ void fetch(int step, Place<T, kRegular> place) const {
    const T* from = place.in(array_);
    uint4* to = slot(step);
    if (place.is_one_access(from)) {
      copy_async</*kDrawsNeighbours=*/false>(to, reinterpret_cast<const uint4*>(from));
    } else if (sizeof(T) > 2 || (place.count % 2 == 0 && aligned_to(4, from))) {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const bool there = word * 4 < place.count * int{sizeof(T)};
        copy_async(&to->x + word, reinterpret_cast<const unsigned*>(from) + word * there, there);
      }
    } else {
      Vector<T, N> pack;
#pragma unroll
      for (int i = 0; i < N; ++i) pack.at[i] = i < place.count ? from[i] : T(0.f);
      *to = bit_cast<uint4>(pack);
    }
  }

  __device__ __forceinline__ void read(int step, Compute<T> (&values)[N]) const {
    unpack<T>(*slot(step), values);
  }

 private:
  __device__ __forceinline__ uint4* slot(int step) const {
    return &slots_[(step < kept_ ? step : kept_ + ((step - kept_) & (kRing - 1))) * blockDim.x];
  }

  const T* array_;
  int kept_;
  SharedPointer<uint4> slots_;
};

template <typename T, bool kRegular>
__device__ __forceinline__ void store(T* array, Place<T, kRegular> place,
                                      const Compute<T> (&values)[kPack<T>]) {
  constexpr int N = kPack<T>;
  const Vector<T, N> pack = narrowed<T>(values);
  T* to = place.in(array);
  if (place.is_one_access(to)) {
    *reinterpret_cast<uint4*>(to) = bit_cast<uint4>(pack);
  } else if (sizeof(T) == 2 && place.count % 2 == 0 && aligned_to(4, to)) {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      if (word * 2 < place.count) {
        reinterpret_cast<unsigned*>(to)[word] = bit_cast<Vector<unsigned, 4>>(pack).at[word];
      }
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < place.count) to[i] = pack.at[i];
    }
  }
}

// The first loop goes forwards, and the second backwards, so that it starts with what the L2 cache
// still holds. `fetch(step)` starts a step's copies, if it needs any, and `work(step)` uses them.
template <bool kBackwards>
class Loop {
 public:
  __device__ __forceinline__ explicit Loop(int steps) : steps_(steps) {}

  template <typename Fetch>
  __device__ __forceinline__ void start(Fetch fetch) const {
#pragma unroll 1
    for (int turn = 0; turn < kRing - 1; ++turn) begin(turn, fetch);
  }

  template <typename Fetch, typename Work>
  __device__ __forceinline__ void run(Fetch fetch, Work work) const {
#pragma unroll 1
    for (int turn = 0; turn < steps_; ++turn) {
      begin(turn + kRing - 1, fetch);
      await_batches<kRing - 1>();
      work(step(turn));
    }
  }

 private:
  __device__ __forceinline__ int step(int turn) const {
    return kBackwards ? steps_ - 1 - turn : turn;
  }

  template <typename Fetch>
  __device__ __forceinline__ void begin(int turn, Fetch fetch) const {
    if (turn < steps_) fetch(step(turn));
    end_batch();
  }

  int steps_;
};

// Whether the first loop has left a step in shared memory.
__device__ __forceinline__ bool is_held(const Grid& g, int step) {
  return step < g.kept || step >= g.steps - kRing;
}

// Double precision has no kernels for regular problems, since its arithmetic is what takes the
// time.
template <typename T>
constexpr bool kHasRegular = sizeof(T) < 8;

template <typename T, typename... Arrays>
bool is_regular(const Task& task, Arrays... arrays) {
  const int64_t size = task.outer * task.channels * task.inner;
  const bool whole = task.planar() ? task.inner % kPack<T> == 0 : task.outer % task.copies() == 0;
  return whole && task.instances * size / kPack<T> <= UINT_MAX && aligned_to(16, arrays...);
}

inline Card this_card() { return {multiprocessors(), shared_limit(), kBlockReserve}; }

// A launch whose blocks all run at once, so that they may wait for each other. Any other launch
// could hang beside the kernels of another stream.
template <typename Problem>
void launch_together(void (*kernel)(Problem, Grid), int blocks, int threads, int shared_bytes,
                     cudaStream_t stream, Problem problem, Grid grid) {
  allow_shared(kernel, shared_bytes);
  void* arguments[] = {&problem, &grid};
  check(cudaLaunchCooperativeKernel(kernel, blocks, threads, arguments, shared_bytes, stream));
}

template <typename Problem>
void run(void (*kernel)(Problem, Grid), const Problem& problem, const Task& task, const Plan* given,
         cudaStream_t stream) {
  const Plan plan = given ? *given : choose(task, this_card());
  require(plan.tiles(task) + plan.together <= INT_MAX, "the array has too many tiles");
  Grid grid(task, plan);
  const int64_t blocks = plan.together * plan.bands;
  const int bytes = plan.shared_bytes(task);
  if (plan.meeting == Meeting::kBarrier) {
    return launch_together(kernel, blocks, plan.threads(), bytes, stream, problem, grid);
  }
  if (plan.meeting == Meeting::kSecondLaunch) {
    grid.loops = Loops::kFirst;
    launch(kernel, blocks, plan.threads(), bytes, stream, problem, grid);
    grid.loops = Loops::kSecond;
  }
  launch(kernel, blocks, plan.threads(), bytes, stream, problem, grid);
}

}  // namespace jax_ops::norm
