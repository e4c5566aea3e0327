// The mean of many channels, with `Channels::kSame` and channels last.
//
// A thread owns 16 bytes of channels in a column of bins, and walks down it. Bilinear weights are
// separable, and all bins of a column have the same ones along x. So the thread sums each row of
// pixels once, and a sample is a blend of the last two such sums. That reads a pixel once, however
// many samples and bins of the column touch it.
//
// As in general.cuh, neighbouring threads own a slice of the channels. All boxes go through as
// many slices as the L2 cache holds of one image, and then through the next.
#pragma once

#include "common/shared.cuh"
#include "roi/general.cuh"

namespace jax_ops::roi::columns {

constexpr int kThreads = 256;
constexpr int kLeastLanes = 8, kSliceLanes = 16;
constexpr int kMostTaps = 64;                  // A column with more goes sample by sample.
constexpr int kListPitch = kMostTaps / 2 + 1;  // Odd, so that columns lie in different banks.
constexpr int kMostReads = 4096;  // For one thread, so that the largest box does not end last.

template <typename Real>
struct Tap {
  int pixel;
  Real weight;
};

template <typename Real>
using Pair = Vector<Tap<Real>, 2>;

// A span as weights on an even number of pixels: all that it reaches, or if that is fewer, two for
// each sample.
template <typename Real>
struct Taps {
  Line<Real> line;
  int low, high, count;
  bool by_sample;

  __device__ __forceinline__ explicit Taps(const Line<Real>& line) : line(line) {
    const int2 reach = line.reach();
    const int samples = line.count > 0 ? line.count : 0;
    const int pixels = samples ? (reach.y - reach.x + 2) & ~1 : 0;
    low = reach.x, high = reach.y, by_sample = 2 * samples <= pixels;
    count = min(2 * samples, pixels);
  }

  __device__ __forceinline__ Tap<Real> operator[](int i) const {
    if (by_sample) {
      const Sample<Real> sample = line[i / 2];
      const Real weight = i % 2 ? sample.fraction : 1 - sample.fraction;
      return {i % 2 ? sample.high : sample.low, weight * line.factor};
    }
    return {min(low + i, high), low + i <= high ? line.weight_of(low + i) * line.factor : 0};
  }
};

// What a thread reads.
template <typename T>
struct Column {
  const char* map;  // Its channels of its image's first pixel.
  unsigned pitch;   // Of the pixels, in bytes.
  int height, width;
  SharedPointer<Pair<Compute<T>>> list;
  int pairs;
};

// A thread's column has a run of the rows of bins.
struct Grid {
  int lanes, items;  // Threads of a column, and columns of a block.
  int rows, runs;    // Bins in a run, and runs in a box's column.
  int cached;        // Slices that a box goes through together.
  int64_t slice_blocks, blocks;
  Divisor by_lanes, by_columns, by_runs;

  template <typename T>
  explicit Grid(const Problem<T>& p) : by_columns(p.columns) {
    const int packs = p.channels / kPack<T>;
    lanes = packs < 2 * kSliceLanes ? packs : kSliceLanes;
    items = kThreads / lanes, by_lanes = Divisor(lanes);

    int64_t pixels = 0, bin_reads = 1;  // The second is for a box as large as its map.
    for (int l = 0; l < p.levels; ++l) {
      const auto taps = [&](int side, int bins) {
        return std::min<int64_t>(side / bins + 2, 2 * p.sample_limit);
      };
      const Level<T>& level = p.level[l];
      pixels += int64_t{level.height} * level.width;
      bin_reads = std::max(bin_reads, taps(level.height, p.rows) * taps(level.width, p.columns));
    }
    // Few boxes take short runs too, so that there are threads for the whole card.
    const int64_t columns = int64_t{p.boxes} * p.columns;
    const int64_t filling = columns * p.rows / ceil_div(multiprocessors() * 2048, packs);
    runs = ceil_div(p.rows, std::max<int64_t>(std::min(kMostReads / bin_reads, filling), 1));
    rows = ceil_div(p.rows, runs), by_runs = Divisor(runs);

    const int64_t slices = ceil_div(packs, lanes);
    const int64_t fitting = device_attribute(cudaDevAttrL2CacheSize) / 3 / (pixels * lanes * 16);
    const int64_t rounds = ceil_div(slices, std::max<int64_t>(fitting, 1));
    cached = ceil_div(slices, rounds);
    slice_blocks = ceil_div(columns * runs, items);
    blocks = rounds * slice_blocks * cached;
  }
};

// The sum of a thread's channels along one row of pixels. It keeps the last row that it was given.
template <typename T, typename Real = Compute<T>>
class RowSum {
 public:
  Real at[kPack<T>] = {};

  __device__ __forceinline__ void move_to(int row, const Column<T>& column) {
    if (row == row_) return;
    row_ = row;
    for (Real& sum : at) sum = 0;
    int pair = 0;
#pragma unroll 1
    for (; pair + 2 <= column.pairs; pair += 2) add<2>(column, pair);
    if (pair < column.pairs) add<1>(column, pair);
  }

 private:
  template <int kPairs>
  __device__ __forceinline__ void add(const Column<T>& column, int first) {
    Pair<Real> pairs[kPairs];
    uint4 bits[2 * kPairs];
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) {
      if (i % 2 == 0) pairs[i / 2] = column.list[first + i / 2];
      const unsigned pixel = row_ * column.width + pairs[i / 2].at[i % 2].pixel;
      bits[i] = __ldg(reinterpret_cast<const uint4*>(column.map + uint64_t{pixel} * column.pitch));
    }
#pragma unroll
    for (int i = 2 * kPairs - 1; i >= 0; --i) {  // Last first, so all loads start before a sum.
      Real values[kPack<T>];
      unpack<T>(bits[i], values);
#pragma unroll
      for (int k = 0; k < kPack<T>; ++k) at[k] += values[k] * pairs[i / 2].at[i % 2].weight;
    }
  }

  int row_ = -1;
};

// Pools `count` bins of a column, from the one whose span and result are given.
template <typename T, typename Real = Compute<T>>
__device__ __forceinline__ void walk_down(const Problem<T>& p, const Column<T>& column,
                                          const Span<Real>* spans, int count, T* to) {
  RowSum<T> even, odd;  // A sample lies between an even row and an odd one.
#pragma unroll 1
  for (int row = 0; row < count; ++row) {
    const Line<Real> down(spans[row], column.height, p.sample_limit);
    Real total[kPack<T>] = {};
#pragma unroll 1
    for (Real s = 0; s < down.count; ++s) {
      const Sample<Real> sample = down[s];
      const bool swap = sample.low & 1;
      even.move_to(swap ? sample.high : sample.low, column);
      odd.move_to(swap ? sample.low : sample.high, column);
      const Real high = sample.fraction, low = 1 - high;
      for (int k = 0; k < kPack<T>; ++k) {
        total[k] = total[k] + even.at[k] * (swap ? high : low) + odd.at[k] * (swap ? low : high);
      }
    }
    for (Real& value : total) value *= down.factor;
    store_pack(to + int64_t{row * p.columns} * p.channels, total);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 4   ? 4
                                            : sizeof(T) == 2 ? 3
                                                             : 2)
    kernel(const __grid_constant__ Problem<T> p, const __grid_constant__ Grid grid, T* result) {
  using Real = Compute<T>;
  constexpr int V = kPack<T>;
  unsigned round = blockIdx.x;
  const unsigned in_round = take_digit(round, grid.cached);
  const int own = grid.by_lanes.quotient(threadIdx.x), lane = threadIdx.x - own * grid.lanes;
  const int64_t item = int64_t{take_digit(round, grid.slice_blocks)} * grid.items + own;
  const unsigned channel = ((round * grid.cached + in_round) * grid.lanes + lane) * V;
  const bool idle = own == grid.items || item >= p.boxes * p.columns * grid.runs;
  const int place = idle ? 0 : item, run = grid.by_columns.quotient(place);
  const int column = place - run * p.columns, box = grid.by_runs.quotient(run);
  const int first = (run - box * grid.runs) * grid.rows, count = min(grid.rows, p.rows - first);

  const int2 source = source_of(p, box);
  const Level<T>& level = p.level[source.y];
  const Span<Real>* spans = p.spans + int64_t{box} * (p.rows + p.columns);
  const Taps<Real> taps(Line<Real>(spans[p.rows + column], level.width, p.sample_limit));
  Pair<Real>* list = shared_memory<Pair<Real>>() + own * kListPitch;
  const bool listed = taps.count <= kMostTaps;
#pragma unroll 1
  for (int i = lane; i < taps.count && listed && !idle; i += grid.lanes) {
    list[i / 2].at[i % 2] = taps[i];
  }
  __syncthreads();
  if (idle || channel >= p.channels) return;

  const T* map =
      level.map + int64_t{source.x} * (level.height * level.width) * p.channels + channel;
  T* to = result + int64_t{(box * p.rows + first) * p.columns + column} * p.channels + channel;
  if (listed) {
    const Column<T> pixels{reinterpret_cast<const char*>(map),
                           p.channels * unsigned{sizeof(T)},
                           level.height,
                           level.width,
                           SharedPointer(list),
                           taps.count / 2};
    return walk_down(p, pixels, spans + first, count, to);
  }
#pragma unroll 1
  for (int row = first; row < first + count; ++row, to += int64_t{p.columns} * p.channels) {
    const Bin<Real> bin(p, level, spans_of(p, box, row, column));
    *reinterpret_cast<Vector<T, V>*>(to) =
        bin.template pool<false, T, V>(general::reader<V>(map, p.channels));
  }
}

// Samples that lie over two pixels apart share none. A typical box has a quarter of its map's side.
template <typename T>
bool samples_share_pixels(const Problem<T>& p) {
  const auto near = [&](int side, int bins) { return side <= int64_t{8} * bins * p.sample_limit; };
  return std::all_of(p.level, p.level + p.levels, [&](const Level<T>& level) {
    return near(level.height, p.rows) || near(level.width, p.columns);
  });
}

template <typename T>
bool suit(const Problem<T>& p, const T* result) {
  bool suits = p.mapping == Channels::kSame && !p.max && aligned_to(16, result);
  for (const auto& level : p.level) suits &= aligned_to(16, level.map);
  // Only of float32 does general.cuh move 16 bytes at a time too, and it has less to set up.
  suits &= sizeof(T) != 4 || samples_share_pixels(p);
  const int packs = p.channels / kPack<T>;
  return suits && p.channels % kPack<T> == 0 && kLeastLanes <= packs && packs <= INT_MAX / 16;
}

template <typename T>
void forward(const Problem<T>& p, T* result, cudaStream_t stream) {
  const Grid grid(p);
  const size_t bytes = grid.items * kListPitch * sizeof(Pair<Compute<T>>);
  launch(kernel<T>, grid.blocks, kThreads, bytes, stream, p, grid, result);
}

}  // namespace jax_ops::roi::columns
