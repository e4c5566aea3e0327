// The gradient of the mean, without atomics and so always reproducible.
//
// A warp owns a tile of 4 x 4 pixels of 32 * V channels, and keeps their sums in registers. It adds
// the bins that touch the tile in order, by box, row and column. One box has only a few of them, so
// to keep its lanes busy and many loads under way, the warp takes 32 boxes at a time, and their
// bins in batches of 16. While a batch's cotangents travel to shared memory, half of the lanes work
// out its weights on the tile's rows, and half those on the columns.
#pragma once

#include <cub/warp/warp_scan.cuh>

#include "common/shared.cuh"
#include "roi/pool.cuh"

namespace jax_ops::roi::tiles {

constexpr int kSide = 4;
constexpr int kWarps = 4;
constexpr int kBatch = kWarp / 2;
constexpr int kMostFloatBoxes = 1 << 14;  // With more for an image, a float32 sum loses 6 bits.

// How many tiles the levels up to each one have in an image.
struct Counts {
  int64_t upto[kMaxLevels] = {}, slices, warps;

  // For tiles of so many rows, columns and channels.
  template <typename T>
  Counts(const Problem<T>& p, const Gradients<T>& d, int rows, int columns, int channels) {
    int64_t tiles = 0;
    for (int l = 0; l < p.levels; ++l) {
      if (d.maps[l])
        tiles += ceil_div(p.level[l].height, rows) * ceil_div(p.level[l].width, columns);
      upto[l] = tiles;
    }
    require(tiles <= INT_MAX, "the maps are too large");
    slices = ceil_div(p.channels, channels);
    warps = tiles * slices * p.images;
  }
};

// A warp's part of a map, which may stick out of it.
struct Tile {
  int image, level, top, left, height, width;
};

// A warp's shared memory.
template <typename T, int V>
struct Stage {
  Vector<T, V> cotangents[kBatch][kWarp];
  Vector<Compute<T>, kSide> weights[2 * kBatch];  // On the rows, and then on the columns.
  int boxes[2 * kWarp];
};

// The mask of those among 32 boxes of an image's range that may touch these pixels of a map: from
// the first to the last row, and from the first to the last column.
template <typename T>
__device__ __forceinline__ unsigned boxes_on(const Problem<T>& p, const Gradients<T>& d, int image,
                                             int level, int4 pixels, unsigned first, unsigned end) {
  const unsigned box = first + threadIdx.x % kWarp;
  bool touches = box < end;
  if (touches) {
    const int2 source = p.sources ? __ldg(p.sources + box) : int2{image, 0};
    const int4 bounds = __ldg(d.bounds + box);
    touches = (source.x == image) & (source.y == level) & (bounds.x <= pixels.y) &
              (bounds.y >= pixels.x) & (bounds.z <= pixels.w) & (bounds.w >= pixels.z);
  }
  return __ballot_sync(kAllLanes, touches);
}

// Calls visit(box) for the boxes that may touch a tile, in order, with one in each lane. Lanes that
// are left over get -1. `queue` has room for two boxes a lane.
template <typename T, typename Visit>
__device__ __forceinline__ void for_32_boxes(const Problem<T>& p, const Gradients<T>& d,
                                             const Tile& tile, int* queue, Visit visit) {
  const int lane = threadIdx.x % kWarp;
  const int4 pixels{tile.top, tile.top + kSide - 1, tile.left, tile.left + kSide - 1};
  const int2 range = range_of(p, tile.image);
  const unsigned end = max(range.y, 0);
  int waiting = 0;
  for (unsigned first = range.x;; waiting = max(waiting - kWarp, 0)) {
    for (; first < end && waiting < kWarp; first += kWarp) {
      const unsigned found = boxes_on(p, d, tile.image, tile.level, pixels, first, end);
      if (found >> lane & 1) queue[waiting + __popc(found & ((1u << lane) - 1))] = first + lane;
      waiting += __popc(found);
    }
    if (waiting == 0) return;
    __syncwarp();
    const int box = lane < waiting ? queue[lane] : -1;
    if (lane + kWarp < waiting) queue[lane] = queue[lane + kWarp];
    __syncwarp();
    visit(box);
  }
}

// Which of a box's rows or columns of bins touch 4 pixels: the first, and how many.
template <typename Real>
__device__ __forceinline__ int2 run_on(const Span<Real>* spans, int bins, int first_pixel, int size,
                                       int sample_limit) {
  int first = bins, end = 0;
#pragma unroll 4
  for (int bin = 0; bin < bins; ++bin) {
    const int2 reach = Line<Real>(spans[bin], size, sample_limit).reach();
    if (reach.x < first_pixel + kSide && reach.y >= first_pixel) {
      first = min(first, bin), end = bin + 1;
    }
  }
  return {first, max(end - first, 0)};
}

struct Place {
  int box, row, column;
  bool ends_row;  // Whether it is the last of its row to touch the tile.
};

// The bins of up to 32 boxes that touch a tile, as one list. All lanes call its functions.
class Bins {
 public:
  template <typename T>
  __device__ __forceinline__ Bins(const Problem<T>& p, const Tile& tile, int box) : box_(box) {
    int2 rows{}, columns{};
    if (box >= 0) {
      const auto* spans = p.spans + int64_t{box} * (p.rows + p.columns);
      rows = run_on(spans, p.rows, tile.top, tile.height, p.sample_limit);
      columns = run_on(spans + p.rows, p.columns, tile.left, tile.width, p.sample_limit);
    }
    row_ = rows.x, column_ = columns.x, columns_ = columns.y;
    cub::WarpScan<int>::TempStorage unused;  // A whole warp scans by shuffles.
    cub::WarpScan<int>(unused).InclusiveSum(rows.y * columns.y, end_);
  }

  __device__ __forceinline__ int size() const { return of(kWarp - 1, end_); }

  __device__ __forceinline__ Place operator[](int i) const {
    int lane = 0, start = 0;
#pragma unroll
    for (int step = kWarp / 2; step > 0; step /= 2) {
      const int end = of(lane + step - 1, end_);
      if (end <= i) lane += step, start = end;
    }
    const unsigned columns = of(lane, columns_);
    const int row = (i - start) / columns, column = i - start - row * columns;
    return {of(lane, box_), of(lane, row_) + row, of(lane, column_) + column,
            column + 1 == columns};
  }

 private:
  static __device__ int of(int lane, int value) { return __shfl_sync(kAllLanes, value, lane); }

  int box_, row_, column_, columns_, end_;  // A lane's box has the list's places before `end_`.
};

// Brings a batch's cotangents and weights to the stage. Lanes i and i + 16 hold its place i.
template <typename T, int V>
__device__ __forceinline__ void fetch(const Problem<T>& p, const Tile& tile, const T* cotangent,
                                      Place place, int count, Stage<T, V>& stage) {
  using Real = Compute<T>;
  const int lane = threadIdx.x % kWarp;
  const bool across = lane >= kBatch;
  const Span<Real> span = p.spans[int64_t{place.box} * (p.rows + p.columns) +
                                  (across ? p.rows + place.column : place.row)];
  const int bin = (place.box * p.rows + place.row) * p.columns + place.column;
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const T* from = cotangent + int64_t{__shfl_sync(kAllLanes, bin, i)} * p.channels;
    if constexpr (sizeof(Vector<T, V>) >= 4) {
      copy_async(&stage.cotangents[i][lane], reinterpret_cast<const Vector<T, V>*>(from),
                 i < count);
    } else {
      stage.cotangents[i][lane].at[0] = __ldg(from);
    }
  }
  const Line<Real> line(span, across ? tile.width : tile.height, p.sample_limit);
  auto weights = line.template weights_from<kSide>(across ? tile.left : tile.top);
  for (Real& weight : weights.at) weight *= line.factor;
  stage.weights[lane] = weights;
  await_copies();
}

// Bilinear weights are separable, so the bins of a row are summed along x first. `ends` has a bit
// for each bin that ends such a sum, and the last bin of the batch is one of them.
template <typename T, int V, typename Sum>
__device__ __forceinline__ void add_batch(const Stage<T, V>& stage, unsigned ends,
                                          Sum (&sums)[kSide][kSide][V]) {
  using Real = Compute<T>;
  const SharedPointer cotangents(&stage.cotangents[0][threadIdx.x % kWarp]);
  const SharedPointer weights(stage.weights);
#pragma unroll 1
  for (int bin = 0; ends >> bin; ++bin) {
    Real line[kSide][V] = {};
#pragma unroll 1
    for (;; ++bin) {
      const Vector<T, V> g = cotangents[bin * kWarp];
      const Vector<Real, kSide> on_column = weights[kBatch + bin];
#pragma unroll
      for (int i = 0; i < kSide * V; ++i) {
        line[i / V][i % V] += Real(g.at[i % V]) * on_column.at[i / V];
      }
      if (ends >> bin & 1) break;
    }
    const Vector<Real, kSide> on_row = weights[bin];
#pragma unroll
    for (int y = 0; y < kSide; ++y) {
      if (on_row.at[y] == 0) continue;
#pragma unroll
      for (int i = 0; i < kSide * V; ++i)
        sums[y][i / V][i % V] += line[i / V][i % V] * on_row.at[y];
    }
  }
}

template <typename T, int V, typename Sum = Compute<T>>
__global__ void __launch_bounds__(kWarps* kWarp, sizeof(T) == 8 ? 2 : 4)
    kernel(const __grid_constant__ Problem<T> p, const __grid_constant__ Gradients<T> d,
           const __grid_constant__ Counts counts) {
  const int lane = threadIdx.x % kWarp;
  int64_t task = thread_index() / kWarp;
  if (task >= counts.warps) return;
  // The coarse levels go first, since more boxes touch each of their tiles.
  int index = counts.upto[p.levels - 1] - 1 - take_digit(task, counts.upto[p.levels - 1]),
      level = 0;
  const int64_t channel = (take_digit(task, counts.slices) * kWarp + lane) * V;
  const int image = task;
  while (index >= counts.upto[level]) ++level;
  if (level > 0) index -= counts.upto[level - 1];
  const int height = p.level[level].height, width = p.level[level].width;
  const int left = take_digit(index, ceil_div(width, kSide)) * kSide, top = index * kSide;
  const Tile tile{image, level, top, left, height, width};
  const T* cotangent = d.cotangent + min(channel, int64_t{p.channels - V});

  Stage<T, V>& stage = shared_memory<Stage<T, V>>()[threadIdx.x / kWarp];
  Sum sums[kSide][kSide][V] = {};
  for_32_boxes(p, d, tile, stage.boxes, [&](int box) {
    const Bins bins(p, tile, box);
#pragma unroll 1
    for (int first = 0, count; (count = min(bins.size() - first, kBatch)) > 0; first += count) {
      const Place place = bins[first + min(lane % kBatch, count - 1)];
      const unsigned last = 1u << (count - 1);
      const unsigned ends = (__ballot_sync(kAllLanes, place.ends_row) & (last - 1)) | last;
      fetch(p, tile, cotangent, place, count, stage);
      __syncwarp();
      add_batch(stage, ends, sums);
      __syncwarp();
    }
  });

  if (channel >= p.channels) return;
#pragma unroll
  for (int i = 0; i < kSide * kSide; ++i) {
    const int y = top + i / kSide, x = left + i % kSide;
    Vector<T, V> values;
    for (int k = 0; k < V; ++k) values.at[k] = T(Compute<T>(sums[i / kSide][i % kSide][k]));
    T* to = d.maps[level] + ((int64_t{image} * height + y) * width + x) * p.channels + channel;
    if (y < height && x < width) *reinterpret_cast<Vector<T, V>*>(to) = values;
  }
}

template <typename T>
bool crowded(const Problem<T>& p) {
  return sizeof(T) < 8 && p.boxes / p.images > kMostFloatBoxes;
}

template <typename T>
void backward(const Problem<T>& p, const Gradients<T>& d, cudaStream_t stream) {
  constexpr int V = std::min(kPack<T>, 4);
  bool wide = !crowded(p) && p.channels % V == 0 && p.channels > kWarp;
  for (T* map : d.maps) wide &= aligned_to(alignof(Vector<T, V>), map, d.cotangent);
  const Counts counts(p, d, kSide, kSide, kWarp * (wide ? V : 1));
  const auto narrow = crowded(p) ? kernel<T, 1, double> : kernel<T, 1>;
  launch(wide ? kernel<T, V> : narrow, ceil_div(counts.warps, kWarps), kWarps * kWarp,
         kWarps * (wide ? sizeof(Stage<T, V>) : sizeof(Stage<T, 1>)), stream, p, d, counts);
}

}  // namespace jax_ops::roi::tiles
