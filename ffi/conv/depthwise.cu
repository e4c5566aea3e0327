// The launchers of depthwise convolution: which kernel suits a window, and how the work is cut.

#include "conv/depthwise.cuh"

namespace jax_ops::depthwise {
namespace {

// Short windows are bound by memory, and take 16 bytes of channels and short strips. Long ones are
// bound by instructions, and take half the channels and twice the strip, which loads less.
template <int kChannels, int kStrip, int kTaps, bool kExact = false>
struct Shape {
  static constexpr int V = kChannels, R = kStrip, J = kTaps;
  static constexpr bool kOneRun = kExact;
};

// Calls run(shape) with the shape for a pass on these arrays.
template <typename T, typename Run, typename... Pointers>
void with_shape(const Problem& problem, bool transposed, Run run, Pointers... arrays) {
  if constexpr (sizeof(T) < 8) {
    constexpr int N = kPack<T>;
    const Axis short_x = Pass(problem, transposed, 4).x, long_x = Pass(problem, transposed, 8).x;
    const auto is = [](const Axis& x, int taps) {
      return x.phases == 1 && !x.upsamples && x.size == taps;
    };
    const bool vectors = problem.multiplier == 1 && aligned_to(16, arrays...);
    if (vectors && problem.channels % N == 0 && short_x.longest_run() <= 4) {
      if (is(short_x, 3)) return run(Shape<N, 4, 3, true>{});
      if (is(short_x, 4)) return run(Shape<N, 4, 4, true>{});
      return run(Shape<N, 4, 4>{});
    }
    if (vectors && problem.channels % (N / 2) == 0) {
      return is(long_x, 7) ? run(Shape<N / 2, 8, 7, true>{}) : run(Shape<N / 2, 8, 7>{});
    }
  }
  run(Shape<1, 8, 4>{});
}

template <typename T>
void run_correlate(const Problem& problem, bool transposed, const T* source,
                   const Compute<T>* kernel, T* target, cudaStream_t stream) {
  const Fans fans = transposed ? Fans{problem.multiplier, 1} : Fans{1, problem.multiplier};
  const auto run = [&](auto shape) {
    using S = decltype(shape);
    const auto function = correlate<T, S::V, S::R, S::J, S::kOneRun>;
    const Slices slices(transposed ? problem.channels : problem.outputs(), S::V);
    Pass pass(problem, transposed, S::R);
    // Tall tiles share the work of finding them, but a few waves of blocks have to remain.
    const int64_t waves = slices.blocks(pass.tiles) / resident_blocks(function, kThreads, 0);
    pass.set_rows(std::clamp<int64_t>(waves / 3, 1, 8));
    launch(function, slices.blocks(pass.tiles), kThreads, 0, stream, pass, slices, fans, source,
           kernel, target);
  };
  with_shape<T>(problem, transposed, run, source, kernel, target);
}

// Cuts the pass into tiles of the height with which the longest of `parts` parts is shortest. To
// find a tile costs about half a row.
void balance(Pass& pass, int64_t parts) {
  const auto cost = [&](int rows) {
    pass.set_rows(rows);
    return ceil_div(pass.tiles, parts) * (2 * pass.tile_rows + 1);
  };
  int best = 1;
  for (int rows = 2; rows <= std::min(pass.y.targets, 64); ++rows) {
    if (cost(rows) < cost(best)) best = rows;
  }
  pass.set_rows(best);
}

}  // namespace

template <typename T>
void features(const Problem& problem, const T* image, const Compute<T>* kernel, T* features,
              cudaStream_t stream) {
  run_correlate(problem, false, image, kernel, features, stream);
}

template <typename T>
void image(const Problem& problem, const T* features, const Compute<T>* kernel, T* image,
           cudaStream_t stream) {
  run_correlate(problem, true, features, kernel, image, stream);
}

template <typename T>
void kernel(const Problem& problem, const T* image, const T* features, Compute<T>* kernel,
            Compute<T>* partial_sums, int64_t capacity, cudaStream_t stream) {
  const auto run = [&](auto shape) {
    using S = decltype(shape);
    const auto function = sum_products<T, S::V, S::R, S::J>;
    const Slices slices(problem.outputs(), S::V);
    Pass pass(problem, false, S::R);
    Runs runs(pass, S::J);
    // As many parts as let all blocks run at once, so that they end together.
    const int64_t workers = resident_blocks(function, kThreads, 0) / slices.count * slices.workers;
    const int64_t parts = std::clamp<int64_t>(workers / runs.count(), 1, capacity);
    balance(pass, parts);
    runs.part_tiles = ceil_div(pass.tiles, parts);
    runs.parts = ceil_div(pass.tiles, runs.part_tiles);
    launch(function, slices.blocks(runs.parts * runs.count()), kThreads, 0, stream, pass, slices,
           runs, problem.multiplier, image, features, partial_sums);
    const int size = problem.window.taps() * problem.outputs();
    launch(add_parts<Compute<T>>, ceil_div(size, kAddColumns), kAddColumns * kAddRows, 0, stream,
           partial_sums, runs.parts, size, kernel);
  };
  with_shape<T>(problem, false, run, image, features);
}

#define INSTANTIATE(T)                                                                        \
  template void features(const Problem&, const T*, const Compute<T>*, T*, cudaStream_t);      \
  template void image(const Problem&, const T*, const Compute<T>*, T*, cudaStream_t);         \
  template void kernel(const Problem&, const T*, const T*, Compute<T>*, Compute<T>*, int64_t, \
                       cudaStream_t);
JAX_OPS_EACH_FLOAT(INSTANTIATE)

}  // namespace jax_ops::depthwise
