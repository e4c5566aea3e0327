// Greedy suppression of sorted boxes. A block owns an image, and takes a tile of boxes at a time.
//
// Each thread tests one box against all that are kept so far, which ends most of them. The
// survivors close ranks. Then each warp in turn settles its 32 among themselves, and the later
// warps drop what those suppress. The block stops at `max_output`, or at the last candidate.
//
// Where many boxes are kept, that first test is nearly all of the work, and one block is too slow
// for it. So the boxes go in stages that double in length. Before each, the whole card drops those
// of its boxes that the earlier stages suppress, and the block tests only for what it keeps itself.

#include "boxes/boxes.h"
#include "boxes/group.cuh"
#include "common/shared.cuh"
#include "jax_ops/launch.cuh"

namespace jax_ops::boxes {
namespace {

// So that a tile fits in 64 KB.
template <typename Real>
constexpr int kMaxThreads = 4096 / sizeof(Real);

constexpr int kFirstStage = 4096;
constexpr int kLeastKeptForStages = 1024;  // With fewer, a tile takes little longer than a launch.
constexpr int kDropWarps = 8;

// In the order. The sort writes the first in place of every box after the last candidate.
constexpr int kNoBox = -1, kDropped = -2;

// Places in the order.
struct Stage {
  int begin, end;
};

// What a stage leaves to the next.
template <typename Real>
struct Progress {
  Borders<Real> borders;
  int count;  // Of the kept boxes.
};

template <typename Real>
__device__ __forceinline__ Group<Real>* kept_of(const Problem<Real>& p, int64_t image) {
  return static_cast<Group<Real>*>(p.scratch) + image * p.groups();
}

template <typename Real>
__device__ __forceinline__ Progress<Real>& progress_of(const Problem<Real>& p, int64_t image) {
  return reinterpret_cast<Progress<Real>*>(kept_of(p, p.images))[image];
}

// The tile's groups follow it in shared memory.
template <typename Real>
struct alignas(16) Shared {
  Borders<Real> borders;
  int survivors[kWarp];  // How many each warp has.
  unsigned kept[kWarp];  // The mask of each group of survivors.
};

__device__ __forceinline__ unsigned earlier_lanes() { return (1u << threadIdx.x % kWarp) - 1; }

template <typename Real>
__device__ __forceinline__ Box<Real> load(const Problem<Real>& p, int64_t image, int index) {
  const int64_t at = image * p.boxes + index;
  const Real* corners = p.corners + 4 * at;
  const int* words = p.classes + p.class_words * at;
  const int2 label{p.class_words > 0 ? words[0] : 0, p.class_words > 1 ? words[1] : 0};
  return {corners[0], corners[1], corners[2], corners[3], label, index};
}

// Spaces the borders' boxes evenly over the candidates of the first tile.
template <typename Real>
__device__ __forceinline__ void choose_borders(const Problem<Real>& p, const int* order,
                                               Borders<Real>& borders) {
  const int count = __syncthreads_count(threadIdx.x < p.boxes && order[threadIdx.x] >= 0);
  if (threadIdx.x < kWarp - 1 && count > 0) {
    const Box<Real> box = load(p, blockIdx.x, order[threadIdx.x * count / (kWarp - 1)]);
    borders.at[threadIdx.x] = {{(box.x1 + box.x2) / 2, (box.y1 + box.y2) / 2}};
  }
  __syncthreads();
}

// Moves the boxes that are alive to the front of the tile, in order, and returns their number.
template <typename Real>
__device__ __forceinline__ int close_ranks(const Box<Real>& box, bool alive, int* counts,
                                           Group<Real>* tile) {
  const int warp = threadIdx.x / kWarp;
  const unsigned lanes = __ballot_sync(kAllLanes, alive);
  if (threadIdx.x % kWarp == 0) counts[warp] = __popc(lanes);
  const int total = __syncthreads_count(alive);
  if (alive) {
    int place = __popc(lanes & earlier_lanes());
    for (int w = 0; w < warp; ++w) place += counts[w];
    tile[place / kWarp].boxes[place % kWarp] = box;
  }
  __syncthreads();
  return total;
}

// The lanes that greedy suppression keeps, given for each the earlier lanes that overlap it. Round
// n has the first n lanes right, and a few rounds usually have all.
__device__ __forceinline__ unsigned settle(bool alive, unsigned rivals) {
  for (unsigned kept = __ballot_sync(kAllLanes, alive);;) {
    const unsigned next = __ballot_sync(kAllLanes, alive && !(rivals & kept));
    if (next == kept) return kept;
    kept = next;
  }
}

template <typename Real>
__global__ void __launch_bounds__(kMaxThreads<Real>)
    keep_kernel(const __grid_constant__ Problem<Real> p, Stage stage) {
  Shared<Real>& shared = *shared_memory<Shared<Real>>();
  auto* tile = reinterpret_cast<Group<Real>*>(&shared + 1);
  Group<Real>* kept = kept_of(p, blockIdx.x);
  const int* order = p.order + int64_t{blockIdx.x} * p.boxes;
  int* indices = p.indices + int64_t{blockIdx.x} * p.max_output;
  const Real threshold = p.thresholds[blockIdx.x];
  const int thread = threadIdx.x, warp = thread / kWarp, lane = thread % kWarp;
  int count = stage.begin > 0 ? progress_of(p, blockIdx.x).count : 0;
  if (count >= p.most_kept() && stage.end < p.boxes) return;
  const int first_group = count / kWarp;
  choose_borders(p, order, shared.borders);

  for (int first = stage.begin;
       first < stage.end && count < p.most_kept() && order[first] != kNoBox; first += blockDim.x) {
    const int index = first + thread < stage.end ? order[first + thread] : kNoBox;
    bool alive = index >= 0;
    Box<Real> box{};
    if (alive) {
      box = load(p, blockIdx.x, index);
      box.strips = shared.borders.strips_of(box, threshold);
    }
    for (int g = first_group; g * kWarp < count && __any_sync(kAllLanes, alive); ++g) {
      alive = alive && !kept[g].suppressors(box, threshold);
    }

    const int survivors = close_ranks(box, alive, shared.survivors, tile);
    alive = thread < survivors;
    unsigned rivals = 0;
    if (warp * kWarp < survivors) {
      tile[warp].make_masks(survivors - warp * kWarp);
      __syncwarp();
      if (alive) {
        box = tile[warp].boxes[lane];
        rivals = tile[warp].template suppressors<true>(box, threshold, earlier_lanes());
      }
    }

    const int before = count;
    for (int g = 0; g * kWarp < survivors && count < p.most_kept(); ++g) {
      if (warp == g) {
        const unsigned lanes = settle(alive, rivals);
        if (lane == 0) shared.kept[g] = lanes;
        const int place = count + __popc(lanes & earlier_lanes());
        if (lanes >> lane & 1 && place < p.most_kept()) {
          kept[place / kWarp].boxes[place % kWarp] = box;
          indices[place] = box.index;
        }
      }
      __syncthreads();
      const unsigned lanes = shared.kept[g];
      count += __popc(lanes);
      if (warp > g) alive = alive && !tile[g].suppressors(box, threshold, lanes);
    }
    if (count >= p.most_kept()) break;

    for (int g = before / kWarp + warp; count > before && g * kWarp < count;
         g += blockDim.x / kWarp) {
      kept[g].make_masks(count - g * kWarp);
    }
    __syncthreads();
  }
  if (stage.end < p.boxes) {
    Progress<Real>& progress = progress_of(p, blockIdx.x);
    if (thread < kWarp - 1) progress.borders.at[thread] = shared.borders.at[thread];
    if (thread == 0) progress.count = count;
    return;
  }
  for (int64_t place = count + thread; place < p.max_output; place += blockDim.x) {
    indices[place] = -1;
  }
}

// A block owns 32 boxes of a stage, and its warps share out the kept groups.
template <typename Real>
__global__ void __launch_bounds__(kDropWarps* kWarp)
    drop_kernel(const __grid_constant__ Problem<Real> p, Stage stage) {
  unsigned image = blockIdx.x;
  const int place = stage.begin +
                    take_digit(image, ceil_div(stage.end - stage.begin, kWarp)) * kWarp +
                    threadIdx.x % kWarp;
  const Progress<Real>& progress = progress_of(p, image);
  if (progress.count >= p.most_kept()) return;
  int* order = p.order + int64_t{image} * p.boxes;
  const int index = place < stage.end ? order[place] : kNoBox;
  __syncthreads();
  if (index < 0) return;
  const Real threshold = p.thresholds[image];
  Box<Real> box = load(p, image, index);
  box.strips = progress.borders.strips_of(box, threshold);
  const Group<Real>* kept = kept_of(p, image);
  bool alive = true;
  for (int g = threadIdx.x / kWarp; g * kWarp < progress.count && alive; g += kDropWarps) {
    alive = !kept[g].suppressors(box, threshold);
  }
  if (!alive) order[place] = kDropped;
}

}  // namespace

template <typename Real>
void suppress(Problem<Real> p, Scratch scratch, cudaStream_t stream) {
  require(p.boxes <= INT_MAX - kMaxThreads<Real>, "too many boxes");  // A tile may end past them.
  p.scratch = scratch.take(p.images * (p.groups() * sizeof(Group<Real>) + sizeof(Progress<Real>)));
  static_assert(sizeof(Shared<Real>) + kMaxThreads<Real> / kWarp * sizeof(Group<Real>) <= 64 << 10);
  const int warps = std::min<int64_t>(ceil_div(p.boxes, kWarp), kMaxThreads<Real> / kWarp);
  const size_t bytes = sizeof(Shared<Real>) + warps * sizeof(Group<Real>);
  // Many images fill the card without stages.
  const bool staged = p.most_kept() >= kLeastKeptForStages && p.boxes > 2 * kFirstStage &&
                      4 * p.images <= multiprocessors();
  for (Stage stage{0, staged ? kFirstStage : p.boxes};;) {
    launch(keep_kernel<Real>, p.images, warps * kWarp, bytes, stream, p, stage);
    if (stage.end == p.boxes) return;
    stage = {stage.end, stage.end + std::min(stage.end, p.boxes - stage.end)};
    launch(drop_kernel<Real>, p.images * ceil_div(stage.end - stage.begin, kWarp),
           kDropWarps * kWarp, 0, stream, p, stage);
  }
}

template void suppress(Problem<float>, Scratch, cudaStream_t);
template void suppress(Problem<double>, Scratch, cudaStream_t);

}  // namespace jax_ops::boxes
