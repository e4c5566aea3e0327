// Runs a program of rows.cuh with one large block for each row, where rows are many and long.
//
// The blocks of a split row load, compute and wait in turn, so few of a multiprocessor's warps
// compute at any time. That holds up a loss in a half type, which has much arithmetic for each
// byte. Here all warps compute while they load or store. A thread keeps its first packs in shared
// memory for the second pass. That pass runs backwards, and so finds the others in the L2 cache.
#pragma once

#include "common/rows.cuh"

namespace jax_ops {
namespace long_rows_detail {

constexpr int kDepth = 2;  // Packs of each input that a thread has on their way to registers.

struct Plan {
  int classes;
  int held;          // Packs of each input that fit shared memory.
  int ahead;         // How many packs before their use they are drawn into the L2 cache.
  unsigned follows;  // The block that will take this one's place is about so many later.
};

// What a program's `pick` needs of a tile.
template <typename T>
struct WholeRow {
  static constexpr int first_class = 0;
  int classes;
  const T* values;

  __device__ Compute<T> read(int, int index) const { return values[index]; }
};

// Calls use(pack, its bits, load_next) for `first`, `first + step` and so on, while they are in
// [0, count). `use` calls `load_next` as soon as it has done with the bits.
template <int kInputs, typename Load, typename Use>
__device__ __forceinline__ void for_each_pack(int first, int step, unsigned count, Load load,
                                              Use use) {
  uint4 bits[kDepth][kInputs];
#pragma unroll
  for (int i = 0; i < kDepth; ++i) {
    if (first + i * step < count) load(first + i * step, bits[i]);
  }
#pragma unroll 1
  for (int pack = first;;) {
#pragma unroll
    for (int i = 0; i < kDepth; ++i, pack += step) {
      if (pack >= count) return;
      use(pack, bits[i], [&] {
        if (pack + kDepth * step < count) load(pack + kDepth * step, bits[i]);
      });
    }
  }
}

// Gives each thread the block's state. All threads must call it, and only once.
template <typename Program, typename Row, typename State>
__device__ __forceinline__ State merge_block(const Program& program, const Row& row, State state) {
  const unsigned lane = threadIdx.x % kWarp;
  State* const states = shared_memory<State>();
#pragma unroll 1
  for (bool across_warps = false;; across_warps = true) {
#pragma unroll 1
    for (int apart = 1; apart < kWarp; apart *= 2) {
      program.merge(state, row, cub::ShuffleIndex<kWarp>(state, lane ^ apart, kAllLanes));
    }
    if (across_warps) return state;
    if (lane == 0) states[threadIdx.x / kWarp] = state;
    __syncthreads();
    state = lane < blockDim.x / kWarp ? states[lane] : State{};
  }
}

template <typename Program>
constexpr int kThreads = kMaxRowThreads * Program::kBlocks;

// Shared memory holds a state for each warp, and then the packs.
template <typename Program>
__global__ void __launch_bounds__(kThreads<Program>)
    long_kernel(const __grid_constant__ Program program, const __grid_constant__ Plan plan) {
  using T = typename Program::T;
  using State = typename Program::State;
  constexpr int N = kPack<T>, kInputs = Program::kInputs;
  const int64_t offset = int64_t{blockIdx.x} * plan.classes;
  auto row = program.open(blockIdx.x, offset);
  const int thread = threadIdx.x, threads = blockDim.x;
  const int head = -offset & (N - 1), readable = max(min(row.limit, plan.classes), 0);
  const int packs = max(readable - head, 0) / N;
  const auto pack_of = [&](const T* array, int pack) {
    return reinterpret_cast<const uint4*>(array + offset + head) + pack;
  };
  const SharedPointer<uint4> held(reinterpret_cast<uint4*>(shared_memory<State>() + kWarp));
  const auto fragment = [&](int pack) { return Fragment{head + pack * N, 1, 0, plan.classes}; };
  const auto prefetch = [&](int pack, int64_t bytes_on) {
#pragma unroll
    for (int s = 0; s < kInputs; ++s) {
      prefetch_line(reinterpret_cast<const char*>(pack_of(program.input(s), pack)) + bytes_on);
    }
  };

  // The classes before the first whole pack are pack -1. Those after the last follow `packs`.
  const auto for_each_edge = [&](auto visit) {
#pragma unroll 1
    for (int pack = thread == 0 && head ? -1 : packs + thread; head + pack * N < plan.classes;
         pack = pack < 0 ? packs : pack + threads) {
      Compute<T> values[kInputs][N];
#pragma unroll
      for (int i = 0; i < kInputs * N; ++i) {
        const unsigned index = fragment(pack).index(i % N);
        values[i / N][i % N] =
            index < readable ? Compute<T>(program.input(i / N)[offset + index]) : Program::kFiller;
      }
      visit(fragment(pack), values);
    }
  };

  State state;
  for (int pack = thread; pack < min(plan.ahead, packs); pack += threads) prefetch(pack, 0);
  if (thread == threads - 1) {
    program.pick(state, row, WholeRow<T>{plan.classes, program.input(0) + offset}, 0);
  }
  for_each_pack<kInputs>(
      thread, threads, packs,
      [&](int pack, auto& bits) {
#pragma unroll
        for (int s = 0; s < kInputs; ++s) {
          const uint4* const from = pack_of(program.input(s), pack);
          bits[s] = pack < plan.held ? __ldcs(from) : __ldcg(from);
        }
        if (plan.ahead && pack + plan.ahead < packs) prefetch(pack + plan.ahead, 0);
      },
      [&](int pack, auto& bits, auto load_next) {
        Compute<T> values[kInputs][N];
#pragma unroll
        for (int s = 0; s < kInputs; ++s) {
          if (pack < plan.held) held[s * plan.held + pack] = bits[s];
          unpack<T>(bits[s], values[s]);
        }
        load_next();
        program.add(state, row, fragment(pack), values);
      });
  if (packs * N != plan.classes) {
    State edges;  // A program takes the classes of one state in their order.
    for_each_edge([&](Fragment at, auto& values) { program.add(edges, row, at, values); });
    program.merge(state, row, edges);
  }
  if (blockIdx.x + plan.follows < gridDim.x) {
    const int64_t apart = int64_t{plan.follows} * plan.classes * sizeof(T);
    for (int pack = thread; pack < min(plan.ahead, packs); pack += threads) prefetch(pack, apart);
  }
  program.close(row, merge_block(program, row, state), thread == 0);

  T* const output = program.output();
  if (!output) return;
  for_each_pack<kInputs>(
      thread < packs ? packs - 1 - (packs - 1 - thread) % threads : -1, -threads, packs,
      [&](int pack, auto& bits) {
#pragma unroll
        for (int s = 0; s < kInputs; ++s) {
          bits[s] = pack < plan.held ? held[s * plan.held + pack]
                                     : __ldcs(pack_of(program.input(s), pack));
        }
      },
      [&](int pack, auto& bits, auto load_next) {
        Compute<T> values[kInputs][N];
#pragma unroll
        for (int s = 0; s < kInputs; ++s) unpack<T>(bits[s], values[s]);
        load_next();
        program.map(row, fragment(pack), values);
        Vector<T, N> result;
        store_pack(result.at, values[0]);
        __stcs(const_cast<uint4*>(pack_of(output, pack)), bit_cast<uint4>(result));
      });
  for_each_edge([&](Fragment at, auto& values) {
    program.map(row, at, values);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (at.holds(i)) output[offset + at.index(i)] = T(values[0][i]);
    }
  });
}

// False, with nothing launched, if the rows do not suit this kernel.
template <typename Program>
bool launch_if_suited(const Program& program, const Rows& rows, cudaStream_t stream) {
  using T = typename Program::T;
  using State = typename Program::State;
  constexpr int kInputs = Program::kInputs, kPackBytes = 16 * kInputs;
  if (rows.outer == 0 || rows.inner != 1) return false;
  if (Layout(rows, {sizeof(T), kInputs, sizeof(State), true}, shared_limit()).parts == 1) {
    return false;
  }
  for (int s = 0; s < kInputs; ++s) {
    if (!aligned_to(16, program.input(s), program.output())) return false;
  }

  constexpr int kStateBytes = kWarp * sizeof(State);
  const bool writes = program.output();
  const int64_t packs = writes ? rows.classes / kPack<T> : 0;  // Those of the second pass.
  const int cache = device_attribute(cudaDevAttrL2CacheSize);
  const auto held = [&](int blocks) -> int {
    const int room = (shared_limit() + kBlockReserve) / blocks - kBlockReserve - kStateBytes;
    return std::min<int64_t>(packs, room / kPackBytes / kWarp * kWarp);
  };
  const auto read_twice = [&](int blocks) {
    return (packs - held(blocks)) * kPackBytes * blocks * multiprocessors();
  };

  // While a block starts or merges, the multiprocessor's other blocks compute. More of them hide
  // that better, but leave each less shared memory, and so more for the cache to hold.
  int blocks = writes ? 3 : 4;
  while (blocks > 1 && read_twice(blocks) > cache) --blocks;
  // A divergence has so much arithmetic that it gains even if memory has to serve some of that.
  if (read_twice(blocks) > (kInputs == 1 ? 1 : 2.5) * cache) return false;
  const int at_once = blocks * multiprocessors();
  if (2 * rows.outer < at_once) return false;  // Splitting the rows keeps more of the card busy.

  const int ahead = writes ? cache / 8 / at_once / kPackBytes : 0;
  const Plan plan{static_cast<int>(rows.classes), held(blocks), ahead,
                  static_cast<unsigned>(at_once)};
  launch(long_kernel<Program>, rows.outer, kThreads<Program> / blocks / kWarp * kWarp,
         kStateBytes + plan.held * kPackBytes, stream, program, plan);
  return true;
}

}  // namespace long_rows_detail

// As `run_rows`. The program's `pick` must also take a `WholeRow` for its tile.
template <typename Program>
void run_long_rows(const Program& program, const Rows& rows, cudaStream_t stream) {
  if constexpr (sizeof(typename Program::T) == 2) {
    if (long_rows_detail::launch_if_suited(program, rows, stream)) return;
  }
  run_rows(program, rows, stream);
}

}  // namespace jax_ops
