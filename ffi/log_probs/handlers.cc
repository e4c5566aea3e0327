// The XLA handler of log-probabilities. jax_ops/_src/log_probs/cuda.py makes its calls.

#include "common/attributes.h"
#include "log_probs/log_probs.h"

namespace jax_ops {
namespace {

void run(cudaStream_t stream, Buffer logits, Buffer limit, Buffer scalars, Buffer picked,
         Buffer weights, Buffer indices, Buffer d_log_probs, Buffer d_entropy, Buffer d_log_sum,
         Output gradient, Output log_probs, Output entropy, Output log_sum, Output row_max,
         Output states, int timeout, bool caps) {
  const Shape shape = shape_of(logits, 3), each = {shape[0], 1};
  if (logits.element_count() == 0) return;
  require(shape[2] == 1, "the classes must be last");
  Rows rows = parse_rows(shape, timeout, *states);
  const Shape every_pick = {shape[0], shape_of(picked, 2)[1]};
  dispatch_float(logits, [&](auto zero) {
    using T = decltype(zero);
    using Real = Compute<T>;
    picks::Problem<T> p{};
    p.logits = array<T>("logits", logits, shape);
    p.limit = per_vmap_index<int>("limit", limit, rows);
    p.scalars = per_vmap_index<picks::Scalars<Real>, Real>("scalars", scalars, rows);
    require(p.scalars.data, "the scalars are missing");
    p.caps = caps;
    p.count = every_pick[1], p.picked = array<Real>("picked", picked, every_pick);
    p.row_max = array<Real>("row_max", *row_max, each);
    p.log_sum = array<Real>("log_sum", *log_sum, each);
    p.entropy = array<Real>("entropy", *entropy, each);
    if ((p.gradient = parse_gradient<T>(*gradient, shape, rows))) {
      p.weights = array<Real>("weights", weights, each);
      p.indices = array<int>("indices", indices, every_pick);
      p.d_log_probs = array<Real>("d_log_probs", d_log_probs, every_pick);
      p.d_entropy = array<Real>("d_entropy", d_entropy, each);
      p.d_log_sum = array<Real>("d_log_sum", d_log_sum, each);
    } else {
      p.log_probs = array<Real>("log_probs", *log_probs, every_pick);
    }
    picks::log_probs(rows, p, stream);
  });
}

}  // namespace

// clang-format off
JAX_OPS_HANDLER(log_probs, run,
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>()
    .Attr<int>("timeout").Attr<bool>("caps"))
// clang-format on

}  // namespace jax_ops
