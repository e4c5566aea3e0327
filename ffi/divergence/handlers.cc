// The XLA handler of the divergences. jax_ops/_src/divergence/cuda.py makes its calls.

#include "common/attributes.h"
#include "divergence/divergence.h"

namespace jax_ops {
namespace {

// `given` and `found` are (4, rows): the student's row_max and log_sum, then the teacher's. With
// `given` the divergence is Jensen-Shannon's, and `found` is (2, rows): its `share` and `pull`.
void run(cudaStream_t stream, Buffer logits, Buffer teacher, Buffer scalars, Buffer given,
         Buffer weights, Buffer limit, Buffer scale, Buffer d_loss, Buffer d_total, Output gradient,
         Output loss, Output found, Output states, int timeout, bool reverse, double beta,
         bool caps, bool shard) {
  const Shape shape = shape_of(logits, 3), each = {shape[0], 1};
  if (logits.element_count() == 0) return;
  require(shape[2] == 1, "the classes must be last");
  Rows rows = parse_rows(shape, timeout, *states);
  const int64_t n = rows.outer;
  dispatch_float(logits, [&](auto zero) {
    using T = decltype(zero);
    using Real = Compute<T>;
    distil::Problem<T> p{};
    p.logits = array<T>("logits", logits, shape), p.teacher = array<T>("teacher", teacher, shape);
    p.scalars = per_vmap_index<distil::Scalars<Real>, Real>("scalars", scalars, rows);
    require(p.scalars.data, "the scalars are missing");
    p.weights = optional<Real>("weights", weights, each);
    p.limit = per_vmap_index<int>("limit", limit, rows), p.caps = caps, p.shard = shard;
    p.scale = per_vmap_index<Real>("scale", scale, rows);
    p.d_loss = optional<Real>("d_loss", d_loss, each);
    p.d_total = optional<Real>("d_total", d_total, each);
    p.loss = optional<Real>("loss", *loss, each);
    p.gradient = parse_gradient<T>(*gradient, shape, rows);

    const bool mixes = given.element_count();
    Real* const sums = optional<Real>("found", *found, {mixes ? 2 : 4, n});
    if (Real* at = mixes ? array<Real>("given", given, {4, n}) : sums) {
      p.own = {at, at + n}, p.teachers = {at + 2 * n, at + 3 * n};
    }
    if (!mixes) return distil::kullback_leibler(rows, p, reverse, stream);
    if (sums) p.share = sums, p.pull = sums + n;
    distil::jensen_shannon(rows, p, beta, stream);
  });
}

}  // namespace

// clang-format off
JAX_OPS_HANDLER(divergence, run,
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>()
    .Attr<int>("timeout").Attr<bool>("reverse").Attr<double>("beta").Attr<bool>("caps")
    .Attr<bool>("shard"))
// clang-format on

}  // namespace jax_ops
