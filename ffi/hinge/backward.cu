#include "hinge/atomic_backward.cuh"
#include "hinge/depthwise.cuh"
#include "hinge/direct.cuh"
#include "hinge/mixed.cuh"
#include "hinge/tiled_backward.cuh"

namespace jax_ops::hinge {

template <typename Real>
void backward(const Problem<Real>& p, Gradients<Real> d, bool deterministic,
              Workspace<Real> workspace, cudaStream_t stream) {
  // `run(pass)` adds at most `terms` terms to each parameter's gradient.
  const auto sum_with = [&](int64_t terms, auto run) {
    d.x.expect_terms(p.fan_out * p.window.overlap(), p.vmap_size);
    d.thresholds.expect_terms(terms, p.vmap_size);
    d.weights.expect_terms(terms, p.vmap_size);
    accumulate<Real>({d.x, d.thresholds, d.weights}, deterministic, stream, run);
  };
  if (p.empty()) return sum_with(0, [](Pass) {});

  pack(p, p.window.taps(), stream);
  if (const auto plan = depthwise::plan_backward(p)) {
    if (deterministic && depthwise::try_with_partials(p, d, *plan, workspace, stream)) return;
    return sum_with(plan->runs,
                    [&](Pass pass) { depthwise::run_backward(p, d, *plan, pass, stream); });
  }
  // For several values a leaf, atomics in shared memory allow more warps, but are reproducible
  // only in two passes.
  const bool tiled = p.planar && (p.extra == 1 || deterministic);
  if (const auto plan = tiled ? tiled_backward::make_plan(p, deterministic) : std::nullopt) {
    if (deterministic && tiled_backward::try_with_partials(p, d, *plan, workspace, stream)) return;
    return sum_with(plan->runs, [&](Pass pass) { tiled_backward::run(p, d, *plan, pass, stream); });
  }
  if (const auto plan = p.planar ? atomic_backward::make_plan(p, deterministic) : std::nullopt) {
    return sum_with(deterministic ? p.pixels() : plan->runs,
                    [&](Pass pass) { atomic_backward::run(p, d, *plan, pass, stream); });
  }
  sum_with(p.pixels(), [&](Pass pass) { direct::run_backward(p, d, pass, stream); });
}

template <typename Real>
void backward(const MixedForest<Real>& p, MixedGradients<Real> d, bool deterministic,
              cudaStream_t stream) {
  d.x.expect_terms(p.outputs, p.vmap_size);
  d.thresholds.expect_terms(p.pixels, p.vmap_size);
  d.weights.expect_terms(p.pixels, p.vmap_size);
  d.mix.expect_terms(ceil_div(p.pixels, kWarp) * Spans(p.extra).count, p.vmap_size);

  pack(p, p.channels, stream);
  accumulate<Real>({d.x, d.thresholds, d.weights, d.mix}, deterministic, stream,
                   [&](Pass pass) { mixed::run_backward(p, d, pass, stream); });
}

template void backward(const MixedForest<float>&, MixedGradients<float>, bool, cudaStream_t);
template void backward(const MixedForest<double>&, MixedGradients<double>, bool, cudaStream_t);
template void backward(const Problem<float>&, Gradients<float>, bool, Workspace<float>,
                       cudaStream_t);
template void backward(const Problem<double>&, Gradients<double>, bool, Workspace<double>,
                       cudaStream_t);

}  // namespace jax_ops::hinge
