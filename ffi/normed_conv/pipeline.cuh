// The three roles of a block's warps, which all work at once on different tiles.
//
// - The *source's* warps turn what they fetch into the operands' tile.
// - The *engine* multiplies that by the kernel, into a tile of the target.
// - The *target's* warps finish and store that. In the backward pass they put `a` in its place,
//   from which the engine then sums the kernel's gradient.
//
// A warp keeps its role and its channels, so their numbers stay in registers, and a round costs
// only a few instructions. With the same warps taking the roles in turn, changing roles took as
// many instructions as the work, and a kernel up to twice as long.
#pragma once

#include "jax_ops/launch.cuh"
#include "norm/sums.cuh"
#include "normed_conv/signals.cuh"
#include "normed_conv/tile.cuh"

namespace jax_ops::normed_conv {

// The signals. Each is one for each of a side's tiles.
enum : int {
  kSourceFull,
  kSourceFree = kSourceFull + kMostSourceTiles,
  kTargetFull = kSourceFree + kMostSourceTiles,
  kTargetDone = kTargetFull + kTargetTiles,
  kSignals = kTargetDone + kTargetTiles
};
static_assert(kSignals * sizeof(uint64_t) <= kSignalPacks * sizeof(Pack));

enum : int { kEngineMeets = 1, kTargetMeets };

// Goes round a side's tiles.
struct Turn {
  int tile = 0, parity = 0;

  __device__ __forceinline__ void advance(int tiles) {
    if (++tile == tiles) tile = 0, parity ^= 1;
  }
};

// Where a thread's pack of each array lands. No other thread reads it, so it needs no signal.
struct Slots {
  SharedPointer<Pack> first;

  __device__ __forceinline__ Pack& operator[](int array) const { return first[array * kWarp]; }
};

// The arrays of a side that land, in the order of their slots. The first may be joined by another.
template <typename T>
struct Landing {
  const T *arrays[3], *joined;
  int split;
};

// What a kernel's launcher works out.
template <typename T>
struct Launch : Plan {
  Landing<T> landings[2];  // The source's and the target's.
  float share;             // That of one pixel in the statistics of y, times backward.cu's gain.
};

// A thread of the source or the target, which goes down one pack of the channels.
struct Place {
  int thread, row, pack;
  int first, channel;  // The first of the tile's, and of the pack's.
  bool works;

  __device__ __forceinline__ Place(const Side& side, int first) : first(first) {
    thread = threadIdx.x - side.first_thread, row = side.by_packs.quotient(thread);
    pack = thread - row * side.packs, channel = first + pack * N;
    works = thread >= 0 && row < side.step && channel < side.channels;
  }

  __device__ __forceinline__ Pack* landing(const Side& side) const {
    const int warp = thread / kWarp * side.depth * side.arrays * kWarp;
    return shared_at<Pack>(side.landing_at + warp + thread % kWarp);
  }

  // Starts the copies of its first turns.
  template <typename T>
  __device__ __forceinline__ void start(const Side& side, const Landing<T>& from) const {
    if (!works) return;
    const int* const list = shared_at<int>(side.lists_at) + row;
#pragma unroll 1
    for (int i = 0; i < side.arrays; ++i) {
      const int split = i == 0 ? from.split : side.channels;
      const Column column(from.arrays[i], from.joined, split, side.channels, channel);
      Pack* const slots = landing(side) + i * kWarp;
#pragma unroll 1
      for (int turn = 0; turn < side.depth; ++turn) {
        column.fetch(list[turn * side.step], slots[turn * side.arrays * kWarp], false);
      }
    }
    // They all count as the first turn's batch.
#pragma unroll 1
    for (int turn = 0; turn < side.depth; ++turn) end_batch();
  }
};

// Each side has three numbers for each channel of a tile. `numbers(channel)` gives them.
template <typename Function>
__device__ __forceinline__ void set_numbers(const Side& side, int first, Function numbers) {
#pragma unroll 1
  for (int own = threadIdx.x; own < side.packs * N; own += blockDim.x) {
    const float3 found = numbers(min(first + own, side.channels - 1));
    float* const to = shared_at<float>(side.numbers_at) + own;
    to[0] = found.x, to[side.packs * N] = found.y, to[2 * side.packs * N] = found.z;
  }
}

// The loops of such a thread.
template <typename Engine, bool kSource>
class Stream : public Place {
 public:
  const Side& side;

  __device__ __forceinline__ Stream(const Place& place, const Plan& g, const Tour& tour)
      : Place(place), side(kSource ? g.source : g.target), g_(g), tour_(tour) {}

  __device__ __forceinline__ Numbers numbers(int which) const {
    return shared_at<Numbers>(side.numbers_at)[which * side.packs + pack];
  }

  // Calls `work(pixel, slots, pack)` for each pixel of each tile, with its pack of the tile, and
  // then `fetch` for a later pixel.
  template <bool kFetches = true, typename Fetch, typename Work>
  __device__ __forceinline__ void run(Fetch fetch, Work work) const {
    const SharedPointer<int> lists(shared_at<int>(side.lists_at) + row);
    const SharedPointer<Pack> slots(landing(side));
    const auto wrapped = [](unsigned offset, unsigned size) { return min(offset, offset - size); };
    const bool deep = side.depth == kDeep;
    unsigned now = 0, coming = side.depth * side.list_step, slot = 0;
    Turn turn;
#pragma unroll 1
    for (int round = 0; round < tour_.rounds; ++round) {
      SharedPointer<Pack> place(
          shared_at<Pack>(side.tiles_at + turn.tile * side.tile_size + pack * side.pitch + row));
      Signal((kSource ? kSourceFree : kTargetFull) + turn.tile).await(turn.parity ^ kSource);
      const unsigned end = now + side.pixels * sizeof(int);
#pragma unroll 1
      for (; works && now < end; now += side.list_step, place.address += side.plane_step) {
        const int pixel = lists.at_byte(now), later = kFetches ? lists.at_byte(coming) : 0;
        Slots own{slots};
        own.first.address += slot;
        if (kFetches) await_batches<kDeep - 1>();
        if (kFetches && !deep) await_batches<kShallow - 1>();
        work(pixel, own, place[0]);
        if (!kFetches) continue;
        fetch(later, own), end_batch();
        coming = wrapped(coming + side.list_step, side.list_ring);
        slot = wrapped(slot + side.slot_step, side.slot_ring);
      }
      now = wrapped(now, side.list_ring);
      if (kSource || Engine::kBackward) Engine::show_tile();
      Signal((kSource ? kSourceFull : kTargetDone) + turn.tile).raise();
      turn.advance(kSource ? g_.source_tiles : kTargetTiles);
    }
  }

  // After `run`, merges the target's `State`s of sums.cuh in a fixed order, and calls
  // `finish(channel, state)`. `state(i)` is the thread's for a channel of its pack.
  template <typename ToState, typename Finish>
  __device__ __forceinline__ void merge(ToState state, Finish finish) const {
    using State = decltype(state(0));
    State* const states = shared_at<State>(g_.source.landing_at);
    const int pitch = side.threads + 4, count = min(g_.slice, side.channels - first);
    meet(kTargetMeets, side.threads);
#pragma unroll
    for (int i = 0; i < N; ++i) states[i * pitch + thread] = state(i);
    meet(kTargetMeets, side.threads);
    const int shift = min(31 - __clz(max(side.step / N, 1)), 5), sharing = 1 << shift;
    const int lane = thread & (sharing - 1), within = thread % kWarp >> shift;
#pragma unroll 1
    for (int own = thread >> shift; own - within < count; own += side.threads >> shift) {
      typename State::Total total{};
      const State* const column = states + own % N * pitch + own / N;
#pragma unroll 4
      for (int other = lane; own < count && other < side.step; other += sharing) {
        total.add(column[other * side.packs]);
      }
      State merged = total.result();
#pragma unroll 1
      for (int half = sharing / 2; half; half /= 2) {
        merged.merge(norm::from_later_lane(merged, half));
      }
      if (lane == 0 && own < count) finish(first + own, merged);
    }
  }

  template <typename T>
  __device__ __forceinline__ Column<T> column(T* array) const {
    return {array, side.channels, channel};
  }

 private:
  const Plan& g_;
  const Tour& tour_;
};

// The engine's rounds. `result(source, target)` and `gradient(source, target)` get tiles' places.
// In the backward pass, some warps may make the results and others sum the gradient.
template <bool kBackward, bool kGradient = kBackward, typename Result, typename Gradient>
__device__ __forceinline__ void drive(const Plan& g, const Tour& tour, Result result,
                                      Gradient gradient, bool makes_results = true) {
  static_assert(kTargetTiles == 2);
  const int threads = g.engine_warps * kWarp;
  const auto places = [&](auto call, Turn source, Turn target) {
    call(g.source.tiles_at + source.tile * g.source.tile_size,
         g.target.tiles_at + target.tile * g.target.tile_size);
  };
  Turn source, target, last_source, last_target, older_source, list{g.ahead};
#pragma unroll 1
  for (int round = 0; round < tour.rounds + kGradient; ++round) {
    if (makes_results && round < tour.rounds) {
      Signal(kSourceFull + source.tile).await(source.parity);
      if (!kBackward) Signal(kTargetDone + target.tile).await(target.parity ^ 1);
      if (kBackward && !kGradient && round >= kTargetTiles) {
        // The gradient of two rounds ago frees its source and this round's target together.
        Signal(kSourceFree + older_source.tile).await(older_source.parity);
      }
      places(result, source, target);
      Signal(kTargetFull + target.tile).raise();
    }
    if (round < tour.rounds) tour.list(round + g.ahead, list.tile, 1, threads);
    if (!kGradient) Signal(kSourceFree + source.tile).raise();
    if (kGradient && round > 0) {
      Signal(kTargetDone + last_target.tile).await(last_target.parity);
      places(gradient, last_source, last_target);
      Signal(kSourceFree + last_source.tile).raise();
    }
    older_source = last_source, last_source = source, last_target = target;
    source.advance(g.source_tiles), target.advance(kTargetTiles), list.advance(g.lists);
  }
}

// The whole of a kernel. `numbers(source, target)` sets those of the sides, from these first
// channels on. `source(stream, tour)` and `target(stream, tour)` are the roles.
//
// An engine is made from the problem, the plan and the tour. All warps call `load_kernel()`, and
// its own call `run()`. `show_tile()` follows writes that it will read.
//
// All roles share one copy of the start, since instructions that run once are slow to fetch. On an
// H100 the first result is still stored only after 7 to 13 µs, which limits small layers.
template <typename Engine, typename T, typename SetNumbers, typename Source, typename Target>
__device__ __forceinline__ void run_roles(const Problem<T>& p, const Launch<T>& g,
                                          SetNumbers numbers, Source source, Target target) {
  const int line = (threadIdx.x * gridDim.x + blockIdx.x) * kWarp;
  if (line < p.kernel_size()) prefetch_line(p.kernel + line);
  if (line < p.channels && p.scale) prefetch_line(p.scale + line);
  if (line < p.channels && p.bias) prefetch_line(p.bias + line);
  if (const int i = threadIdx.x; i < kSignals) {
    const int of_side = (i < kSourceFree ? g.source.threads : g.target.threads) / kWarp;
    const int of_engine = i < kTargetFull ? g.engine_warps : g.result_warps;
    Signal(i).expect(kSourceFree <= i && i < kTargetDone ? of_engine : of_side);
  }
  const Tour tour(g, p.reversed);
  tour.list(0, 0, g.ahead, blockDim.x);
  __syncthreads();

  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const bool is_target = warp >= g.engine_warps + g.source_warps;
  const int first_source = Engine::kDepthwise ? tour.first : 0;
  const Side& side = is_target ? g.target : g.source;
  const Place place(side, is_target ? tour.first : first_source);
  place.start(side, g.landings[is_target]);
  const Engine engine(p, g, tour);
  numbers(first_source, tour.first), engine.load_kernel(), Engine::show_tile();
  __syncthreads();

  if (warp < g.engine_warps) return engine.run();
  if constexpr (Engine::kOthersRegisters) set_registers<Engine::kOthersRegisters, false>();
  is_target ? target(Stream<Engine, false>(place, g, tour), tour)
            : source(Stream<Engine, true>(place, g, tour), tour);
}

template <typename T>
Plan plan_for(const Problem<T>& p, bool backward, bool measured, bool keeps) {
  return choose(task_of(p, backward, measured, keeps), {multiprocessors(), shared_limit()});
}

}  // namespace jax_ops::normed_conv
