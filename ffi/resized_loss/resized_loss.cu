// The forward kernel sums each pixel's classes, and leaves a `Slope`. The backward kernel gathers
// each logit's gradient from the pixels around it. Both blend the large logits in registers, by the
// same steps, so that a logit never exceeds its pixel's maximum.

#include "common/exp_sum.cuh"
#include "resize/strips.cuh"
#include "resized_loss/resized_loss.h"

namespace jax_ops::resized_loss {
namespace {

constexpr int kThreads = 128;

// A product that the compiler does not fuse with a sum.
__device__ __forceinline__ float product(float a, float b) { return __fmul_rn(a, b); }
__device__ __forceinline__ double product(double a, double b) { return __dmul_rn(a, b); }

template <typename Real>
struct Blend {
  Real near, far;

  Blend() = default;
  __device__ __forceinline__ Blend(const Axis<Real>& axis, int pixel)
      : near(__ldg(&axis.weights[pixel][0])), far(__ldg(&axis.weights[pixel][1])) {}

  // A weight of 0 is no dependence.
  __device__ __forceinline__ Real operator()(Real a, Real b) const {
    const Real own = product(near, a);
    return far != 0 ? fma(far, b, own) : own;
  }
};

// Where the logits at the corners of a cell are, in one slice of pixels. In the last cell the far
// corners are the near ones.
template <typename T>
struct Cell {
  const T* first;
  Blend<Compute<T>> along_z;
  int64_t z_step;
  int y_step, x_step;

  __device__ __forceinline__ Cell(const Problem<T>& p, int64_t image, int z, int cell_y, int cell_x)
      : along_z(p.z, z) {
    const int row = p.x.cells * p.pitch;
    z_step = int64_t{p.y.cells} * row;
    first = p.logits + (image * p.z.cells + p.z.cell[z]) * z_step + int64_t{cell_y} * row +
            cell_x * p.pitch;
    y_step = cell_y + 1 < p.y.cells ? row : 0, x_step = cell_x + 1 < p.x.cells ? p.pitch : 0;
  }
};

// The logits of N classes at the corners of a cell, by y and x, blended along z.
template <typename T, int N>
struct Corners {
  using Real = Compute<T>;
  Real at[2][2][N];

  __device__ __forceinline__ Corners(const Cell<T>& cell, int first_class) {
    const T* first = cell.first + first_class;
    read(cell, first, at);
    if (cell.along_z.far == 0) return;
    Real next[2][2][N];
    read(cell, first + cell.z_step, next);
#pragma unroll
    for (int i = 0; i < 4 * N; ++i) {
      Real& own = at[i / N / 2][i / N % 2][i % N];
      own = cell.along_z(own, next[i / N / 2][i / N % 2][i % N]);
    }
  }

  static __device__ __forceinline__ void read(const Cell<T>& cell, const T* first,
                                              Real (&values)[2][2][N]) {
    const auto corner = [&](int i) { return first + (i / 2 * cell.y_step + i % 2 * cell.x_step); };
    if constexpr (N > 1) {
      if (aligned_to(16, first)) {
#pragma unroll
        for (int i = 0; i < 4; ++i) load_pack(corner(i), values[i / 2][i % 2]);
        return;
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * N; ++i) values[i / N / 2][i / N % 2][i % N] = corner(i / N)[i % N];
  }

  __device__ __forceinline__ void along_x(Blend<Real> blend, Real (&edges)[2][N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      edges[0][i] = blend(at[0][0][i], at[0][1][i]), edges[1][i] = blend(at[1][0][i], at[1][1][i]);
    }
  }
};

// The weights of N classes, times a factor.
template <typename T, int N>
__device__ __forceinline__ void class_weights(const Problem<T>& p, int64_t image, int first_class,
                                              Compute<T> factor, Compute<T> (&weights)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    weights[i] = factor;
    if (p.class_weights && first_class + i < p.classes) {
      weights[i] *= __ldg(p.class_weights + image * p.classes + first_class + i);
    }
  }
}

// One pixel's sums over its classes.
template <typename T, bool kSmooths>
struct Sums {
  using Real = Compute<T>;

  ExpSum<T> powers;
  int best_group = 0;  // The first class of the group in which the maximum last rose.
  // Over the unmasked classes: their number, and the sums of t and of t * (row_max - x), where t is
  // the class weight over the number of classes. Relative to the maximum, nothing cancels.
  int unmasked = 0;
  Real target_sum = 0, distance = 0;

  template <int N>
  __device__ __forceinline__ void add(int group, const Real (&x)[N], const Real (&targets)[N]) {
    const Real before = powers.row_max;
    powers.add(x);
    if (powers.row_max > before) best_group = group;
    if constexpr (kSmooths) {
      if (target_sum != 0) distance += target_sum * (powers.row_max - before);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (x[i] == -kInfinity<Real>) continue;
        ++unmasked, target_sum += targets[i], distance += targets[i] * (powers.row_max - x[i]);
      }
    }
  }
};

// The first largest class, where NaN is the largest of all.
template <typename T, bool kSmooths, typename Logit>
__device__ __forceinline__ int predict(const Sums<T, kSmooths>& sums, int classes, Logit logit) {
  const bool spoilt = isnan(sums.powers.logarithm());
  const int begin = spoilt ? 0 : sums.best_group;
  int best = begin;
  Compute<T> most = -kInfinity<Compute<T>>;
#pragma unroll 1
  for (int c = begin; c < classes && !isnan(most); ++c) {
    const auto x = logit(c);
    if (!(x <= most)) most = x, best = c;
    if (!spoilt && most == sums.powers.peak()) break;
  }
  return best;
}

// Writes all that is wanted of one pixel. `logit(c)` gives its logits again.
template <typename T, bool kSmooths, typename Logit>
__device__ __forceinline__ void close(const Problem<T>& p, int64_t image, int64_t pixel,
                                      const Sums<T, kSmooths>& sums, Logit logit) {
  using Real = Compute<T>;
  const int label = __ldg(p.labels + pixel);
  const Real weight = p.weights ? __ldg(p.weights + pixel) : 1;
  const Real smoothing = kSmooths ? __ldg(p.smoothing + image) : 0;
  const bool ignored = weight == 0 || label == p.ignore_index;
  const bool bad = label < 0 || label >= p.classes;
  const Real row_max = sums.powers.row_max, log_sum = sums.powers.logarithm();

  const Real even = kSmooths && sums.unmasked ? smoothing / sums.unmasked : 0;
  Real at_label = 0, distance = even == 0 ? 0 : even * p.classes * sums.distance;
  if (!bad) {
    at_label = 1 - smoothing;
    if (p.class_weights) at_label *= __ldg(p.class_weights + image * p.classes + label);
    const Real picked = logit(label);
    if (at_label != 0) distance += at_label * (row_max - picked);
    // A masked class is infinitely far, and its target takes no part in the gradient.
    if (picked == -kInfinity<Real>) at_label = 0;
  }
  const Real target_sum = at_label + even * p.classes * sums.target_sum;
  if (p.loss) {
    p.loss[pixel] = ignored ? 0 : bad ? kNan<Real> : weight * (distance + target_sum * log_sum);
  }
  if (p.prediction) {
    p.row_max[pixel] = sums.powers.peak(), p.log_sum[pixel] = log_sum;
    p.prediction[pixel] = predict(sums, p.classes, logit);
  }
  if (!p.gradient) return;
  const Real g = weight * __ldg(p.d_loss ? p.d_loss + pixel : p.scale + image);
  p.slopes[pixel] = {row_max, g * target_sum * sums.powers.inverse(), g * at_label,
                     ignored || bad ? -1 : label};
  if (kSmooths) p.even[pixel] = g * even;
}

struct ForwardPlan {
  Radix x, y, z;  // A thread has one column of pixels, in the rows of one cell.
};

template <typename T, bool kSmooths>
__global__ void __launch_bounds__(kThreads, 4)
    forward(const __grid_constant__ Problem<T> p, const __grid_constant__ ForwardPlan plan) {
  using Real = Compute<T>;
  constexpr int N = kPack<T>, kRows = 4;  // The rows share the loads, and the blend along x.
  int64_t image = thread_index();
  const int x = plan.x.take(image), cell_y = plan.y.take(image), z = plan.z.take(image);
  if (image >= p.images) return;
  const Blend<Real> along_x(p.x, x);
  const Cell<T> cell(p, image, z, cell_y, p.x.cell[x]);
  const Real per_class = Real(1) / p.classes;
  for (int y = p.y.starts[cell_y], end = p.y.starts[cell_y + 1]; y < end; y += kRows) {
    Sums<T, kSmooths> sums[kRows];
    Blend<Real> along_y[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) along_y[r] = Blend(p.y, min(y + r, end - 1));
#pragma unroll 1
    for (int group = 0; group < p.classes; group += N) {
      Real edges[2][N], targets[N];
      Corners<T, N>(cell, group).along_x(along_x, edges);
      if constexpr (kSmooths) class_weights(p, image, group, per_class, targets);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (y + r >= end) break;
        Real logits[N];
#pragma unroll
        for (int i = 0; i < N; ++i) logits[i] = along_y[r](edges[0][i], edges[1][i]);
        sums[r].add(group, logits, targets);
      }
    }
#pragma unroll 1
    for (int row = y; row < min(y + kRows, end); ++row) {
      const Blend<Real> blend(p.y, row);
      const int64_t pixel = ((image * p.z.pixels + z) * p.y.pixels + row) * p.x.pixels + x;
      close(p, image, pixel, sums[0], [&](int c) {
        Real edges[2][1];
        Corners<T, 1>(cell, c).along_x(along_x, edges);
        return blend(edges[0][0], edges[1][0]);
      });
#pragma unroll
      for (int r = 1; r < kRows; ++r) sums[r - 1] = sums[r];
    }
  }
}

// A warp has one pack of classes. Its lanes have neighbouring columns of cells, and walk down a
// strip. Each takes from the lane before it what that one's cell gives to their common corners, so
// the first lane only helps. A row's last cell gives nothing, and so a warp may go on into the next
// row.
constexpr int kColumns = kWarp - 1;

struct BackwardPlan {
  Radix packs, x, z, strips;
  int height;
};

// The gradients of a pack of classes at the corners of a cell.
template <typename T, bool kSmooths>
struct Gatherer {
  using Real = Compute<T>;
  static constexpr int N = kPack<T>;

  const Problem<T>& p;
  int first_class;
  Real class_weights[N];
  Real sums[2][2][N] = {};  // By y and x.

  // Adds the pixels that the cell has in slice z.
  __device__ __forceinline__ void add_cell(int64_t image, int z, Real z_weight, int cell_y,
                                           int cell_x) {
    const int x_begin = p.x.starts[cell_x], x_end = p.x.starts[cell_x + 1];
    const int y_begin = p.y.starts[cell_y], y_end = p.y.starts[cell_y + 1];
    if (x_begin == x_end || y_begin == y_end) return;
    const int64_t top = ((image * p.z.pixels + z) * p.y.pixels + y_begin) * p.x.pixels;
    Slope<Real> next = p.slopes[top + x_begin];  // Each is loaded a pixel ahead.
    const Corners<T, N> corners(Cell<T>(p, image, z, cell_y, cell_x), first_class);
#pragma unroll 1
    for (int x = x_begin; x < x_end; ++x) {
      const Blend<Real> along_x(p.x, x);
      Real edges[2][N], column[2][N] = {};
      corners.along_x(along_x, edges);
      int64_t pixel = top + x;
      const int64_t next_top = top + min(x + 1, x_end - 1);
#pragma unroll 1
      for (int y = y_begin; y < y_end; ++y, pixel += p.x.pixels) {
        const Slope<Real> slope = next;
        next = p.slopes[y + 1 < y_end ? pixel + p.x.pixels : next_top];
        if (slope.label >= 0)
          add_pixel(slope, kSmooths ? p.even[pixel] : 0, edges, Blend(p.y, y), column);
      }
#pragma unroll
      for (int end = 0; end < 2; ++end) spread(along_x, z_weight, column[end], sums[end]);
    }
  }

  __device__ __forceinline__ void add_pixel(Slope<Real> slope, Real even, const Real (&edges)[2][N],
                                            Blend<Real> along_y, Real (&column)[2][N]) const {
    Real logits[N], gradients[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      logits[i] = along_y(edges[0][i], edges[1][i]);
      const Real target = slope.label - first_class == i ? slope.at_label : 0;
      gradients[i] = exp_for<T>(logits[i] - slope.row_max) * slope.per_power - target;
      if (kSmooths) gradients[i] -= even * class_weights[i];
    }
    // Without smoothing or a NaN, a masked class has the gradient 0 by itself.
    if (kSmooths || !isfinite(slope.per_power)) {
#pragma unroll
      for (int i = 0; i < N; ++i) gradients[i] = logits[i] == -kInfinity<Real> ? 0 : gradients[i];
    }
    spread(along_y, 1, gradients, column);
  }

  // The transpose of a blend, times a factor.
  static __device__ __forceinline__ void spread(Blend<Real> blend, Real factor,
                                                const Real (&from)[N], Real (&to)[2][N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      to[0][i] += factor * blend.near * from[i];
      if (blend.far != 0) to[1][i] += factor * blend.far * from[i];
    }
  }
};

template <typename T, bool kSmooths>
__global__ void __launch_bounds__(kThreads, 3)
    backward(const __grid_constant__ Problem<T> p, const __grid_constant__ BackwardPlan plan) {
  using Real = Compute<T>;
  constexpr int N = kPack<T>;
  const int lane = threadIdx.x % kWarp;
  int64_t warp = thread_index() / kWarp;
  Gatherer<T, kSmooths> own{p, plan.packs.take(warp) * N};
  const int64_t column = warp * kColumns + lane - 1;
  int64_t image = max(column, int64_t{0});
  const int x = plan.x.take(image), own_z = plan.z.take(image);
  const int begin = plan.strips.take(image) * plan.height;
  const bool exists = column >= 0 && image < p.images;
  if (kSmooths && exists) class_weights(p, image, own.first_class, 1, own.class_weights);
  const int z_begin = p.z.starts[max(own_z - 1, 0)], z_end = p.z.starts[own_z + 1];
#pragma unroll 1
  for (int step = -1; step < plan.height; ++step) {
    const int y = begin + step;
    const bool inside = exists && 0 <= y && y < p.y.cells;
#pragma unroll 1
    for (int z = z_begin; inside && z < z_end; ++z) {
      const Real z_weight = p.z.weights[z][own_z - p.z.cell[z]];
      if (z_weight != 0) own.add_cell(image, z, z_weight, y, x);
    }
    auto& [top, bottom] = own.sums;
    Real whole[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      whole[i] = top[0][i] + __shfl_up_sync(kAllLanes, top[1][i], 1);
      top[0][i] = bottom[0][i], top[1][i] = bottom[1][i], bottom[0][i] = bottom[1][i] = 0;
    }
    if (inside && step >= 0 && lane > 0) {
      const int64_t logit = ((image * p.z.cells + own_z) * p.y.cells + y) * p.x.cells + x;
      T* to = p.gradient + logit * p.pitch + own.first_class;
      if (aligned_to(16, to)) {
        store_pack(to, whole);
      } else {
#pragma unroll
        for (int i = 0; i < N; ++i) to[i] = T(whole[i]);
      }
    }
  }
}

template <typename T, bool kSmooths>
void launch_both(const Problem<T>& p, cudaStream_t stream) {
  const int64_t columns = p.images * p.z.pixels * p.y.cells * p.x.pixels;
  launch(forward<T, kSmooths>, ceil_div(columns, kThreads), kThreads, 0, stream, p,
         ForwardPlan{Radix(p.x.pixels), Radix(p.y.cells), Radix(p.z.pixels)});
  if (!p.gradient) return;
  const auto kernel = backward<T, kSmooths>;
  const int packs = ceil_div(p.classes, kPack<T>);
  const auto threads = [&](int strips) {
    return ceil_div(p.images * strips * p.z.cells * p.x.cells, kColumns) * packs * kWarp;
  };
  const int height =
      banded::strip_height(p.y.cells, threads(1), resident_blocks(kernel, kThreads, 0) * kThreads);
  const int strips = ceil_div(p.y.cells, height);
  launch(kernel, ceil_div(threads(strips), kThreads), kThreads, 0, stream, p,
         BackwardPlan{Radix(packs), Radix(p.x.cells), Radix(p.z.cells), Radix(strips), height});
}

}  // namespace

template <typename T>
void cross_entropy(const Problem<T>& p, cudaStream_t stream) {
  require(p.pitch % kPack<T> == 0, "the logits are not in whole packs");
  p.smoothing ? launch_both<T, true>(p, stream) : launch_both<T, false>(p, stream);
}

#define INSTANTIATE(T) template void cross_entropy(const Problem<T>&, cudaStream_t);
JAX_OPS_EACH_FLOAT(INSTANTIATE)

}  // namespace jax_ops::resized_loss
