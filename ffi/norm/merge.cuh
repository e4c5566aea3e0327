// From each thread's sums to those of whole groups, in an order that the plan alone decides.
//
// On a small array these steps take longer than the loops, so they are written for few
// instructions: threads pass their sums through shared memory, and only the last steps shuffle.
#pragma once

#include <cooperative_groups.h>

#include "norm/sums.cuh"
#include "norm/walk.cuh"

namespace jax_ops::norm {

// A block's tables at the start of shared memory. Their sizes are in `Plan::table_bytes`.
template <typename T>
class Tables {
 public:
  using Real = Compute<T>;
  static constexpr int N = kPack<T>;
  // The numbers of each channel. `kMean` is less the shift. `kRate` is the reciprocal of the
  // standard deviation, and `kFactor` that times the scale. The last two belong to the backward
  // pass.
  enum Row { kMean, kFactor, kBias, kRate, kScale, kSlope, kOffset, kRows };
  static_assert(kRows <= kChannelNumbers);

  __device__ __forceinline__ explicit Tables(const Grid& g) : g_(g) {}

  // Two sums of each thread for a value of its packs, and how many values it has summed in all.
  __device__ __forceinline__ Vector<Real, 2>& sums(int value, int thread) const {
    return shared_memory<Vector<Real, 2>>()[value * blockDim.x + thread];
  }
  __device__ __forceinline__ int& summed(int thread) const {
    return reinterpret_cast<int*>(&sums(g_.lanes, 0))[thread];
  }

  __device__ __forceinline__ Real* row(Row which) const {
    return reinterpret_cast<Real*>(&summed(blockDim.x)) + which * g_.width * N;
  }

  // A row's numbers for the values of a thread's packs.
  __device__ __forceinline__ void read(Row which, const Lane& lane, Real (&values)[N]) const {
    const auto all = reinterpret_cast<const Vector<Real, N>*>(row(which))[lane.column];
    const Real one = row(which)[lane.column];
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = g_.planar ? one : all.at[i];
  }

 private:
  const Grid& g_;
};

// The index in the array of a channel that counts on through the copies of a row.
__device__ __forceinline__ int wrapped(const Layout& p, const Grid& g, int channel) {
  return channel - g.by_channels.quotient(channel) * p.channels;
}

// Fills the tables of the channels, for use after the next barrier.
template <typename T>
__device__ __forceinline__ void load_channels(const Problem<T>& p, const Grid& g,
                                              const Tile& tile) {
  using Real = Compute<T>;
  const Tables<T> tables(g);
#pragma unroll 1
  for (int own = threadIdx.x; own < tile.count; own += blockDim.x) {
    const int channel = wrapped(p, g, tile.first + own);
    const auto read = [&](Parameter<Real> parameter, Real otherwise) {
      const int row = parameter.by_sharing.quotient(tile.instance);
      return parameter.data ? __ldg(parameter.data + int64_t{row} * p.channels + channel)
                            : otherwise;
    };
    const int64_t group = int64_t{tile.instance} * g.groups + g.by_group.quotient(channel);
    const Real scale = read(p.scale, 1), bias = read(p.bias, 0);
    const Real mean = (p.mean ? __ldg(p.mean + group) : 0) - read(p.shift, 0);
    const Real rate = p.mean ? rsqrt(__ldg(p.variance + group) + p.epsilon) : 1;
    tables.row(tables.kMean)[own] = mean, tables.row(tables.kFactor)[own] = rate * scale;
    tables.row(tables.kBias)[own] = bias, tables.row(tables.kRate)[own] = rate;
    tables.row(tables.kScale)[own] = scale;
  }
}

// The partial results in scratch space. Those of a channel, and so of a group, are neighbours.
template <typename Real>
using Part = Vector<Real, 4>;

template <typename T>
__device__ __forceinline__ Part<Compute<T>>* parts_of(const Problem<T>& p, const Grid& g,
                                                      const Tile& tile, int channel) {
  return reinterpret_cast<Part<Compute<T>>*>(p.scratch) +
         (int64_t{tile.instance} * p.channels + channel) * (g.copies * g.bands);
}

// Another block has written it, so it must not come from this one's L1 cache.
template <typename Real>
__device__ __forceinline__ Part<Real> load_part(const Part<Real>* part) {
  Vector<uint4, sizeof(Part<Real>) / 16> words;
#pragma unroll
  for (int i = 0; i < sizeof(words) / 16; ++i) {
    words.at[i] = __ldcg(reinterpret_cast<const uint4*>(part) + i);
  }
  return bit_cast<Part<Real>>(words);
}

// Once the threads have put their sums into the tables, merges them for each channel of the tile,
// and stores `part(channel, state)`. `state(value, thread)` reads a thread's.
template <typename T, typename ToState, typename ToPart>
__device__ __forceinline__ void publish(const Problem<T>& p, const Grid& g, const Tile& tile,
                                        const Lane& lane, ToState state, ToPart part) {
  using State = decltype(state(0, 0));
  __syncthreads();
#pragma unroll 1
  for (int value = threadIdx.x / kWarp; value < g.lanes; value += g.warps) {
    typename State::Total total{};
#pragma unroll 4
    for (int thread = threadIdx.x % kWarp; thread < blockDim.x; thread += kWarp) {
      total.add(state(value, thread));
    }
    State own = total.result();
#pragma unroll 1
    for (int upper = g.height; upper > 1;) {
      const int lower = (upper + 1) / 2;
      const State other = from_later_lane(own, lower * (g.planar ? 1 : g.width));
      if (lane.row + lower < upper) own.merge(other);
      upper = lower;
    }
    if (lane.row != 0) continue;
    const int index = lane.column * g.lanes + value,
              copy = g.by_channels.quotient(tile.first + index);
    const int channel = tile.first + index - copy * p.channels;
    parts_of(p, g, tile, channel)[copy * g.bands + tile.band] = part(index, own);
  }
}

// Waits until the parts that the block needs are published.
__device__ __forceinline__ void meet(const Grid& g) {
  if (g.meeting == Meeting::kBarrier) {
    cooperative_groups::this_grid().sync();
  } else {
    __syncthreads();
  }
}

// One of the sets of channels that `merge_parts` merges, as one of the threads sees it that share
// the work.
struct Merged {
  int first, end, step;  // This thread's share of its channels, by their index in the tile.
  int any;               // One of those channels, for all these threads.
  int64_t index;         // That of the set among those of all instances.
  bool leads;            // This thread is the one in the grid that stores the set's results.
};

// Merges the parts of each group that the tile touches, or else of each channel, and calls
// `finish(merged, state)`. `state(part)` converts a part. Unless `wanted`, the states are empty.
template <bool kGroups, typename T, typename ToState, typename Finish>
__device__ __forceinline__ void merge_parts(const Problem<T>& p, const Grid& g, const Tile& tile,
                                            bool wanted, ToState state, Finish finish) {
  using Real = Compute<T>;
  using State = decltype(state(Part<Real>{}));
  constexpr int kBatch = 6;
  const auto set_of = [&](int channel) { return kGroups ? g.by_group.quotient(channel) : channel; };
  const int members = kGroups ? p.group : 1, shift = g.sharing_bits[kGroups], sharing = 1 << shift;
  const int length = wanted ? members * g.copies * g.bands : 0, lane = threadIdx.x & (sharing - 1);
  const int last = set_of(tile.first + tile.count - 1), within = threadIdx.x % kWarp >> shift;
#pragma unroll 1
  for (int set = set_of(tile.first) + (threadIdx.x >> shift); set - within <= last;
       set += blockDim.x >> shift) {
    const int start = min(set, last) * members, channel = wrapped(p, g, start);
    const Part<Real>* parts = parts_of(p, g, tile, channel);
    typename State::Total total{};
#pragma unroll 1
    for (int index = lane; index < length; index += kBatch * sharing) {
      Part<Real> loaded[kBatch] = {};  // All are loaded first, so that the thread waits once.
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (index + i * sharing < length) loaded[i] = load_part(parts + (index + i * sharing));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) total.add(state(loaded[i]));
    }
    State own = total.result();
#pragma unroll 1
    for (int half = sharing / 2; half; half /= 2) own.merge(from_later_lane(own, half));
    own = shuffled(own, [&](unsigned word) { return __shfl_sync(kAllLanes, word, 0, sharing); });
    if (set > last) continue;
    const int first = start - tile.first, any = max(first, 0);
    const int64_t index =
        int64_t{tile.instance} * (kGroups ? g.groups : p.channels) + set_of(channel);
    const bool leads = lane == 0 && tile.band == 0 && first >= 0 && start == channel;
    finish(Merged{any + lane, min(first + members, tile.count), sharing, any, index, leads}, own);
  }
}

}  // namespace jax_ops::norm
