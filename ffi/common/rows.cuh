// Runs a program that reduces each row and then maps it, and reads the row only once.
//
// A block owns a tile in shared memory, and some of its threads own each row of the tile. A longer
// row is split into parts, whose blocks exchange their states through the L2 cache while they hold
// their tiles. Unlike Hopper's clusters that works on any card and for more than 16 blocks, and
// it measured as fast or faster. A row is read twice only if it is too long for a quarter of the
// blocks that the card runs at once (megabytes on an H100), or if other work keeps them apart.
//
// A program has:
//   T, kInputs, kFiller, input(slot), output()  The arrays. With no output, nothing is mapped.
//   kNarrows                                    Whether it follows `Rows::narrows`.
//   State                                       What a reduction yields. `State{}` is neutral.
//   Row open(row, offset)                       Loads what it needs, and the `limit` of classes.
//   pick(state, row, tile, row in tile)         Called once for each part of a row.
//   add(state, row, fragment, values)
//   merge(state, row, other state)
//   close(row, state, report)                   Given the whole row's state. One thread reports.
//   map(row, fragment, values)                  Leaves the results in `values[0]`.
//
// The output may be the buffer of an input.
#pragma once

#include <cub/util_ptx.cuh>

#include "common/exp_sum.cuh"
#include "common/tile.cuh"

namespace jax_ops {

// The base of a program that maps whole rows of `kCount` arrays, and needs nothing else.
template <typename Element, int kCount>
struct RowMap {
  using T = Element;
  using Real = Compute<T>;
  using Values = Real[kCount][kPack<T>];
  static constexpr int kInputs = kCount, kBlocks = 4;
  static constexpr bool kNarrows = false;

  struct Row {
    static constexpr int limit = INT_MAX;
    Real row_max, factor, mean, share;  // What a program does not use costs nothing.
  };

  const T* inputs[kCount];
  T* result;

  __device__ const T* input(int slot) const { return inputs[slot]; }
  JAX_OPS_INLINE T* output() const { return result; }
  __device__ Row open(int64_t, int64_t) const { return {}; }
  template <typename State>
  __device__ void pick(State&, const Row&, const Tile<T>&, int) const {}
  template <typename State>
  __device__ void merge(State& state, const Row&, const State& other) const {
    state.merge(other);
  }
};

namespace rows_detail {

// Gives each thread its row's state. All threads of the block must call it.
template <typename Program, typename Row, typename State>
__device__ __forceinline__ State merge_row(const Program& program, const Layout& l, const Row& row,
                                           State state) {
  const int end = l.row_threads << l.rank_shift;
  int apart = 1 << l.rank_shift;
  for (; apart < min(end, kWarp); apart *= 2) {
    const int lane = (threadIdx.x ^ apart) % kWarp;
    program.merge(state, row, cub::ShuffleIndex<kWarp>(state, lane, kAllLanes));
  }
  if (apart >= end) return state;
  auto* states =
      reinterpret_cast<State*>(shared_memory<typename Program::T>() + Program::kInputs * l.size);
  states[threadIdx.x] = state;
  __syncthreads();
  const int first = threadIdx.x & ~(end - apart);
  state = states[first];
  for (int other = apart; other < end; other += apart) {
    program.merge(state, row, states[first + other]);
  }
  __syncthreads();
  return state;
}

template <typename Program, typename T>
__device__ __forceinline__ void fetch(const Program& program, const Tile<T>& tile) {
#pragma unroll
  for (int slot = 0; slot < Program::kInputs; ++slot) tile.fetch(program.input(slot), slot);
}

__device__ __forceinline__ void await_tile() {
  await_copies();
  __syncthreads();
}

// Threads without a row stand in for the last one, and write nothing.
template <typename Program, typename T>
__device__ __forceinline__ auto open(const Program& program, const Tile<T>& tile, int r) {
  r = min(r, tile.rows - 1);
  return program.open(tile.first_row + r, tile.offset(r));
}

template <typename Program, typename T, typename Row>
__device__ __forceinline__ auto reduce(const Program& program, const Layout& l, const Tile<T>& tile,
                                       int r, const Row& row) {
  typename Program::State state;
  tile.template sweep<Program::kInputs, false>(
      r, row.limit, Program::kFiller,
      [&](Fragment fragment, auto& values) { program.add(state, row, fragment, values); });
  if (r < tile.rows && l.rank_in_row() == 0) program.pick(state, row, tile, r);
  __syncwarp();
  return merge_row(program, l, row, state);
}

template <typename Program, typename T, typename Row>
__device__ __forceinline__ void map(const Program& program, const Tile<T>& tile, int r,
                                    const Row& row) {
  tile.template sweep<Program::kInputs, true>(
      r, row.limit, Program::kFiller,
      [&](Fragment fragment, auto& values) { program.map(row, fragment, values); });
}

template <typename Program, typename T>
__device__ __forceinline__ void flush(const Program& program, const Layout& l,
                                      const Tile<T>& tile) {
  if constexpr (Program::kNarrows && std::is_same_v<T, float>) {
    if (l.narrows) return tile.flush_narrowed(reinterpret_cast<__nv_bfloat16*>(program.output()));
  }
  tile.flush(program.output());
}

template <typename Program>
__global__ void __launch_bounds__(kMaxRowThreads, Program::kBlocks)
    whole_kernel(const __grid_constant__ Program program, const __grid_constant__ Layout l) {
  const Tile<typename Program::T> tile(l, blockIdx.x, 0);
  fetch(program, tile);
  auto next = open(program, tile, l.own_row());
  await_tile();
#pragma unroll 1
  for (int first = 0; first < tile.rows; first += l.rows_at_once()) {
    const int r = first + l.own_row();
    auto row = next;
    if (first + l.rows_at_once() < tile.rows) next = open(program, tile, r + l.rows_at_once());
    program.close(row, reduce(program, l, tile, r, row), r < tile.rows && l.rank_in_row() == 0);
    if (program.output()) map(program, tile, r, row);
  }
  if (program.output()) flush(program, l, tile);
}

// Split rows take one launch if their parts can wait for each other, and else one for each step.
enum class Step { kAll, kReduce, kMerge, kMap };

// A word of a state that has not arrived. With no flag beside the states, nothing needs a fence.
// A state that holds these bits loses the last one, which only a NaN or a double can.
constexpr int kAbsent = -1;

template <typename State>
__device__ __forceinline__ void publish(State* to, const State& state) {
  int words[sizeof(State) / 4];
  memcpy(words, &state, sizeof state);
#pragma unroll
  for (int i = 0; i < sizeof(State) / 4; ++i) {
    reinterpret_cast<volatile int*>(to)[i] = words[i] == kAbsent ? kAbsent - 1 : words[i];
  }
}

// False if the state has not arrived by the deadline.
template <typename State>
__device__ __forceinline__ bool receive(const State* from, long long deadline, State& state) {
  bool arrived;
  int words[sizeof(State) / 4];
  do {
    arrived = true;
#pragma unroll
    for (int i = 0; i < sizeof(State) / 4; ++i) {
      words[i] = reinterpret_cast<const volatile int*>(from)[i];
      arrived &= words[i] != kAbsent;
    }
  } while (!arrived && clock64() < deadline);
  memcpy(&state, words, sizeof state);
  return arrived;
}

// `states` is (outer, inner, parts + 1). The last part holds the merged state.
template <typename Program, typename State = typename Program::State>
__global__ void __launch_bounds__(kMaxRowThreads, Program::kBlocks)
    split_kernel(const __grid_constant__ Program program, const __grid_constant__ Layout l,
                 State* states, Step step) {
  using Part = Tile<typename Program::T>;
  unsigned index = blockIdx.x;
  const int own = step == Step::kMerge ? 0 : take_digit(index, l.parts), r = l.own_row();
  const Part tile(l, index, own);
  if (step != Step::kMerge) fetch(program, tile);
  for (int slot = 0; step == Step::kAll && slot < Program::kInputs; ++slot)
    tile.prefetch(program.input(slot));
  auto row = open(program, tile, r);
  const bool leader = r < tile.rows && l.rank_in_row() == 0;
  states += (tile.first_row + min(r, tile.rows - 1)) * (l.parts + 1);

  State state;
  if (step == Step::kMap) {
    state = states[l.parts];
    await_tile();
  } else {
    // Nothing makes the card run the other parts now. If they are late, this block reduces them
    // itself, to the same bits. So it can never hang.
    for (Part part = tile;;) {
      if (step != Step::kMerge) {
        await_tile();
        state = reduce(program, l, part, r, row);
        // A part whose state is there may have been overwritten by its result while it was read.
        State earlier;
        if (leader && (part.index == own || !receive(states + part.index, 0, earlier))) {
          publish(states + part.index, state);
        }
        if (step == Step::kReduce) return;
      }
      const long long deadline = clock64() + (part.index == own ? l.timeout : 0);
      bool done = true;
      state = {};
      for (int other = l.rank_in_row(); other < l.parts; other += l.row_threads) {
        State its;
        done &= receive(states + other, deadline, its);
        program.merge(state, row, its);
      }
      done = __syncthreads_and(done);
      if (done && part.index == own) break;
      part = Part(l, index, done ? own : (part.index + 1) % l.parts);
      fetch(program, part);
    }
    state = merge_row(program, l, row, state);
  }
  program.close(row, state, leader && own == 0 && step != Step::kMap);
  if (step == Step::kMerge) {
    if (leader) states[l.parts] = state;
    return;
  }
  map(program, tile, r, row);
  flush(program, l, tile);
}

}  // namespace rows_detail

template <typename Program>
void run_rows(const Program& program, const Rows& rows, cudaStream_t stream) {
  using namespace rows_detail;
  using T = typename Program::T;
  using State = typename Program::State;
  if (rows.outer == 0 || rows.inner == 0) return;
  const bool writes = program.output();
  Layout l(rows, {sizeof(T), Program::kInputs, sizeof(State), writes}, shared_limit());
  const size_t bytes = l.shared_bytes;
  if (l.parts == 1)
    return launch(whole_kernel<Program>, l.tiles, l.threads, bytes, stream, program, l);

  // From about a third of the L2 cache on, lines would leave it before their use.
  l.ahead = device_attribute(cudaDevAttrL2CacheSize) / 25 * 3 / (sizeof(T) * Program::kInputs);
  const int64_t state_bytes = l.outer * l.inner * (l.parts + 1) * sizeof(State);
  const auto kernel = split_kernel<Program>;
  const auto take = [&](Step step) {
    launch(kernel, l.tiles * (step == Step::kMerge ? 1 : l.parts), l.threads, bytes, stream,
           program, l, static_cast<State*>(l.scratch), step);
  };
  if (writes && l.parts <= resident_blocks(kernel, l.threads, bytes) / 4) {
    check(cudaMemsetAsync(l.scratch, kAbsent, state_bytes, stream));
    return take(Step::kAll);
  }
  take(Step::kReduce);
  take(Step::kMerge);
  if (writes) take(Step::kMap);
}

}  // namespace jax_ops
