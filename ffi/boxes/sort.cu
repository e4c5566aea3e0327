// Orders each image's boxes by score.
//
// A detector has few images, so a sort that gives each image one block leaves the card idle. Here
// blocks sort short runs. Then 16 runs at a time become one, in which a box's place is the sum of
// its places in those runs. Up to 16,384 boxes take two launches.

#include <cub/block/block_merge_sort.cuh>
#include <cub/thread/thread_search.cuh>

#include "boxes/boxes.h"
#include "common/floats.cuh"
#include "jax_ops/launch.cuh"

namespace jax_ops::boxes {
namespace {

constexpr int kThreads = 256, kItems = 4, kRun = kThreads * kItems;
constexpr int kMergedRuns = 16;

// No two of an image are equal.
template <typename Score>
struct alignas(2 * sizeof(Score)) Entry {
  Score score;
  std::conditional_t<sizeof(Score) == 4, int32_t, int64_t> index;  // So there is no padding.

  __device__ bool operator<(const Entry& other) const {
    return score > other.score || (score == other.score && index < other.index);
  }
};

template <typename Score>
__global__ void __launch_bounds__(kThreads)
    sort_runs(const Score* scores, int boxes, Entry<Score>* runs) {
  using Sort = cub::BlockMergeSort<Entry<Score>, kThreads, kItems>;
  __shared__ typename Sort::TempStorage storage;
  int64_t image = blockIdx.x;
  const int first = take_digit(image, ceil_div(boxes, kRun)) * kRun + threadIdx.x * kItems;
  Entry<Score> own[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    own[i] = {first + i < boxes ? scores[image * boxes + first + i] : -kInfinity<Score>, first + i};
  }
  Sort(storage).Sort(own, [](const Entry<Score>& a, const Entry<Score>& b) { return a < b; });
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (first + i < boxes) runs[image * boxes + first + i] = own[i];
  }
}

// Writes to `longer`, or to `order` once that would be a single run.
template <typename Score>
__global__ void merge_runs(const Entry<Score>* runs, int64_t images, int boxes, int64_t length,
                           Entry<Score>* longer, int* order) {
  int64_t image = thread_index();
  const int64_t at = take_digit(image, boxes), merged = length * kMergedRuns;
  if (image >= images) return;
  runs += image * boxes;
  const Entry<Score> own = runs[at];
  const int64_t first = at & -merged, end = min(first + merged, int64_t{boxes});
  int64_t place = image * boxes + first;
  for (int64_t run = first; run < end; run += length) {
    place += cub::LowerBound(runs + run, static_cast<int>(min(length, end - run)), own);
  }
  if (merged < boxes) {
    longer[place] = own;
  } else {
    order[place] = own.score > -kInfinity<Score> ? own.index : -1;
  }
}

}  // namespace

template <typename Score>
void sort(const Score* scores, int64_t images, int boxes, Scratch scratch, int* order,
          cudaStream_t stream) {
  require(boxes <= INT_MAX - kRun, "too many boxes");  // A run may end past the last one.
  auto* runs = static_cast<Entry<Score>*>(scratch.take(2 * images * boxes * sizeof(Entry<Score>)));
  auto* longer = runs + images * boxes;
  launch(sort_runs<Score>, images * ceil_div(boxes, kRun), kThreads, 0, stream, scores, boxes,
         runs);
  int64_t length = kRun;
  do {
    launch_over(merge_runs<Score>, images * boxes, stream, runs, images, boxes, length, longer,
                order);
    std::swap(runs, longer);
  } while ((length *= kMergedRuns) < boxes);
}

template void sort(const float*, int64_t, int, Scratch, int*, cudaStream_t);
template void sort(const double*, int64_t, int, Scratch, int*, cudaStream_t);

}  // namespace jax_ops::boxes
