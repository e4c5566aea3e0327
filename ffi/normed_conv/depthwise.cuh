// The engine of a depthwise layer, whose window has K taps a side and a stride of S.
//
// A thread takes a few channels of a strip of cells. In a row of the window, every S-th tap meets
// the same phase, in neighbouring cells: such a *run* slides over the strip.
#pragma once

#include "conv/slide.cuh"
#include "normed_conv/pipeline.cuh"

namespace jax_ops::normed_conv {

// Calls `visit` with each number below `kCount`, as a constant.
template <int kCount, typename Visit>
__device__ __forceinline__ void each_constant(Visit visit) {
  if constexpr (kCount > 0) {
    each_constant<kCount - 1>(visit);
    visit(std::integral_constant<int, kCount - 1>{});
  }
}

// A thread's lane of every `workers`-th strip. It reads only those packs of `a` that its next
// result will overwrite, so workers need not wait for each other.
template <typename T, int K, int S, bool kBackward>
class Worker {
  static constexpr int V = lane_channels(kBackward, K* K), kStrip = strip_cells(kBackward);

 public:
  using Lane = Vector<float, V>;

  __device__ __forceinline__ explicit Worker(const Plan& g) : g_(g) {
    pack_ = g.by_workers.quotient(threadIdx.x / kLanes),
    index_ = threadIdx.x / kLanes - pack_ * g.workers;
  }

  __device__ __forceinline__ void make_result(int source, int target) const {
    const Lane* const weights = shared_at<Lane>(g_.weights_at) + (pack_ * K * K) * kLanes + lane();
    each_strip(source, target, [&](const char* sources, char* targets, auto each_run) {
      Lane sums[kStrip] = {};
      each_run([&](auto slide) {
        slide(sources, [&](int r, int tap, const Lane& value) {
          conv::add_product(sums[r], value, weights[tap * kLanes]);
        });
      });
#pragma unroll
      for (int r = 0; r < kStrip; ++r) {
        conv::Pixel<T, V>::store(reinterpret_cast<T*>(targets + r * sizeof(Pack)), sums[r].at);
      }
    });
  }

  __device__ __forceinline__ void sum_gradient(int source, int target, Lane (&sums)[K * K]) const {
    each_strip(source, target, [&](const char* sources, char* targets, auto each_run) {
      Lane a[kStrip];
#pragma unroll
      for (int r = 0; r < kStrip; ++r) a[r] = conv::load_lane<T, V>(targets + r * sizeof(Pack));
      each_run([&](auto slide) {
        slide(sources, [&](int r, int tap, const Lane& value) {
          conv::add_product(sums[tap], value, a[r]);
        });
      });
    });
  }

  // Adds the workers' sums up in the place of the tiles, and calls `store(tap, channel, sum)`.
  template <typename Store>
  __device__ __forceinline__ void merge(const Lane (&sums)[K * K], Store store) const {
    const int threads = g_.engine_warps * kWarp;
    Lane* const all = shared_at<Lane>(g_.source.tiles_at);
    meet(kEngineMeets, threads);
#pragma unroll
    for (int tap = 0; tap < K * K; ++tap) all[tap * threads + threadIdx.x] = sums[tap];
    meet(kEngineMeets, threads);
#pragma unroll 1
    for (int i = threadIdx.x; i < K * K * g_.slice; i += threads) {
      const int tap = g_.source.by_packs.quotient(i / N), own = i - tap * g_.slice;
      const float* const terms = all[tap * threads].at + own / N * g_.workers * N + own % N;
      float sum = 0;
#pragma unroll 4
      for (int worker = 0; worker < g_.workers; ++worker) sum += terms[worker * N];
      store(tap, own, sum);
    }
  }

 private:
  static constexpr int kLanes = N / V;

  __device__ __forceinline__ static int lane() { return threadIdx.x % kLanes; }

  // Calls `visit(sources, targets, each_run)` for each phase of the target in each strip.
  // `each_run(f)` calls `f(slide)` for the runs that meet it, and `slide(sources, g)` calls
  // `g(r, tap, value)` for the strip's cells and the run's taps.
  template <typename Visit>
  __device__ __forceinline__ void each_strip(int source, int target, Visit visit) const {
    constexpr int kApart = kBackward ? S : 1;  // Taps so far apart meet the same phase.
    const auto at = [&](int tile, const Side& side, int cell) {
      return shared_at<char>(tile + pack_ * side.pitch + cell) + lane() * V * sizeof(T);
    };
    if (pack_ >= g_.source.packs) return;
#pragma unroll 1
    for (int cell = index_ * kStrip; cell < g_.cells; cell += g_.workers * kStrip) {
      each_constant<kApart * kApart>([&](auto start) {
        constexpr int kRow = start / kApart, kColumn = start % kApart;
        const int phase = kBackward && S > 1 ? g_.taps[kRow * K + kColumn].phase : 0;
        visit(at(source, g_.source, cell), at(target, g_.target, phase * g_.cells + cell),
              [&](auto f) {
                each_constant<(K - kRow + kApart - 1) / kApart*(S / kApart)>([&](auto run) {
                  f([&](const char* sources, auto g) {
                    slide<kRow + run / (S / kApart) * kApart, kColumn + run % (S / kApart)>(sources,
                                                                                            g);
                  });
                });
              });
      });
    }
  }

  // Over the run that starts at a tap.
  template <int kRow, int kColumn, typename Visit>
  __device__ __forceinline__ void slide(const char* sources, Visit visit) const {
    constexpr int J = (K - kColumn + S - 1) / S;
    // In the backward pass a later tap meets an earlier cell.
    const auto tap = [](int j) { return kRow * K + kColumn + S * (kBackward ? J - 1 - j : j); };
    conv::slide_over<T, V, sizeof(Pack), kStrip, J>(
        sources + g_.taps[tap(0)].source * sizeof(Pack),
        [&](int r, int j, const Lane& value) { visit(r, tap(j), value); });
  }

  const Plan& g_;
  int pack_, index_;
};

template <typename T, bool kIsBackward>
class Depthwise {
 public:
  static constexpr bool kBackward = kIsBackward, kDepthwise = true;
  static constexpr int kOthersRegisters = 0;

  __device__ __forceinline__ Depthwise(const Problem<T>& p, const Plan& g, const Tour& tour)
      : p_(p), g_(g), tour_(tour) {}

  __device__ __forceinline__ static void show_tile() {}

  // The taps of each pack follow each other, rounded as in a product.
  __device__ __forceinline__ void load_kernel() const {
#pragma unroll 1
    for (int i = threadIdx.x; i < g_.tap_count * g_.slice; i += blockDim.x) {
      const int tap = g_.source.by_packs.quotient(i / N), own = i - tap * g_.slice;
      const float weight = p_.kernel[tap * p_.channels + min(tour_.first + own, p_.channels - 1)];
      shared_at<Numbers>(g_.weights_at)[own / N * g_.tap_count + tap].at[own % N] =
          float(T(weight)) * (kBackward ? g_.undo : 1);
    }
  }

  __device__ __forceinline__ void run() const {
    const bool strided = p_.window.stride[2] > 1;
    if (p_.window.size[2] == 3) return strided ? run<3, 2>() : run<3, 1>();
    strided ? run<5, 2>() : run<5, 1>();
  }

  // The kernel's indices of the four numbers at an index of a part.
  __device__ static Vector<int, 4> locate(const Layer&, const Plan&, int index) {
    return {4 * index, 4 * index + 1, 4 * index + 2, 4 * index + 3};
  }

 private:
  template <int K, int S>
  __device__ __forceinline__ void run() const {
    const Worker<T, K, S, kBackward> worker(g_);
    typename decltype(worker)::Lane sums[K * K] = {};
    drive<kBackward>(
        g_, tour_, [&](int source, int target) { worker.make_result(source, target); },
        [&](int source, int target) { worker.sum_gradient(source, target, sums); });
    if constexpr (kBackward) {
      float* const part = p_.scratch + int64_t{tour_.part} * g_.part_size + tour_.first;
      worker.merge(sums, [&](int tap, int channel, float sum) {
        if (tour_.first + channel < p_.channels) part[tap * p_.channels + channel] = sum;
      });
    }
  }

  const Problem<T>& p_;
  const Plan& g_;
  const Tour& tour_;
};

}  // namespace jax_ops::normed_conv
