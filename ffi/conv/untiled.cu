// The launchers of untiled.cuh: how many channels a thread takes, and how the work is cut.

#include "conv/untiled.cuh"

namespace jax_ops::conv::untiled {
namespace {

template <int kChannels, int kStrip, int kTaps>
struct Shape {
  static constexpr int V = kChannels, R = kStrip, J = kTaps;
};

// Calls run(shape) with the shape for a pass on these arrays.
template <typename T, typename Run>
void with_shape(const Problem& problem, const Arrays<T>& a, Run run) {
  if constexpr (sizeof(T) < 8) {
    constexpr int V = kPack<T> / 2;
    if (problem.outputs == problem.channels && problem.channels % V == 0 &&
        aligned_to(8, a.source, a.kernel, a.target, a.opposite)) {
      return run(Shape<V, 8, 7>{});
    }
  }
  run(Shape<1, 8, 4>{});
}

template <typename T>
void run_target(const Problem& problem, const Arrays<T>& arrays, cudaStream_t stream) {
  const int multiplier = problem.outputs / problem.channels;
  const bool transposed = problem.transposed;
  const Fans fans = transposed ? Fans{multiplier, 1} : Fans{1, multiplier};
  const auto run = [&](auto shape) {
    using S = decltype(shape);
    const auto function = correlate<T, S::V, S::R, S::J>;
    const Slices slices(problem.target_channels(), S::V);
    Pass pass(problem, transposed, S::R);
    // Tall tiles share the work of finding them, but a few waves of blocks have to remain.
    const int64_t waves = slices.blocks(pass.tiles) / resident_blocks(function, kThreads, 0);
    pass.set_rows(std::clamp<int64_t>(waves / 3, 1, 8));
    launch(function, slices.blocks(pass.tiles), kThreads, 0, stream, pass, slices, fans,
           arrays.source, arrays.kernel, arrays.bias, arrays.target);
  };
  with_shape(problem, arrays, run);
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

// The source is the image.
template <typename T>
void run_gradient(const Problem& problem, const Arrays<T>& arrays, cudaStream_t stream) {
  const auto run = [&](auto shape) {
    using S = decltype(shape);
    const auto function = sum_products<T, S::V, S::R, S::J>;
    const Slices slices(problem.outputs, S::V);
    Pass pass(problem, false, S::R);
    Runs runs(pass, S::J);
    // As many parts as let all blocks run at once, so that they end together.
    const int64_t workers = resident_blocks(function, kThreads, 0) / slices.count * slices.workers;
    const int64_t parts = std::clamp<int64_t>(workers / runs.count(), 1, arrays.capacity(problem));
    balance(pass, parts);
    runs.part_tiles = ceil_div(pass.tiles, parts);
    runs.parts = ceil_div(pass.tiles, runs.part_tiles);
    launch(function, slices.blocks(runs.parts * runs.count()), kThreads, 0, stream, pass, slices,
           runs, problem.outputs / problem.channels, arrays.source, arrays.opposite,
           static_cast<Compute<T>*>(arrays.scratch));
    add_parts(problem, runs.parts, arrays, stream);
  };
  with_shape(problem, arrays, run);
}

}  // namespace
}  // namespace jax_ops::conv::untiled

namespace jax_ops::conv {

template <typename T>
void depthwise_untiled(const Problem& problem, const Arrays<T>& arrays, cudaStream_t stream) {
  if (arrays.target) {
    untiled::run_target(problem, arrays.for_target(), stream);
    mend_target(problem, false, arrays, stream);
  }
  if (!arrays.gradient) return;
  untiled::run_gradient(problem, problem.transposed ? arrays.reversed() : arrays.for_gradient(),
                        stream);
}

#define INSTANTIATE(T) \
  template void depthwise_untiled(const Problem&, const Arrays<T>&, cudaStream_t);
JAX_OPS_EACH_FLOAT(INSTANTIATE)

}  // namespace jax_ops::conv
