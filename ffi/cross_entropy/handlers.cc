// The XLA handler of cross entropy. jax_ops/_src/cross_entropy/cuda.py makes its calls.

#include "common/attributes.h"
#include "cross_entropy/cross_entropy.h"

namespace jax_ops {
namespace {

void run(cudaStream_t stream, Buffer logits, Buffer labels, Buffer weights, Buffer class_weights,
         Buffer limit, Buffer class_flags, Buffer flags, Buffer scalars, Buffer unmasked,
         Buffer scale, Buffer d_loss, Buffer d_log_sum, Output gradient, Output loss,
         Output log_sum, Output target_sum, Output row_max, Output prediction, Output states,
         int timeout, int64_t ignore_index, bool smooths, bool tempers, bool caps, bool shard) {
  const Shape shape = shape_of(logits, 3), each = {shape[0], shape[2]};
  if (logits.element_count() == 0) return;
  Rows rows = parse_rows(shape, timeout, *states);
  dispatch_float(logits, [&](auto zero) {
    using T = decltype(zero);
    using Real = Compute<T>;
    loss::Problem<T> p{};
    p.logits = array<T>("logits", logits, shape);
    if (labels.element_type() == ffi::S32) {
      p.labels = array<int>("labels", labels, each);
    } else if (labels.element_type() == kDataType<Real>) {
      p.probabilities = array<Real>("labels", labels, shape);
    } else {
      p.narrow_probabilities = array<T>("labels", labels, shape);
    }
    p.weights = optional<Real>("weights", weights, each);
    p.class_weights = per_vmap_index<Real>("class_weights", class_weights, rows, rows.classes);
    p.limit = per_vmap_index<int>("limit", limit, rows);
    p.class_flags = per_vmap_index<bool>("class_flags", class_flags, rows, rows.classes);
    p.flags = optional<bool>("flags", flags, shape);
    p.scalars = per_vmap_index<loss::Scalars<Real>, Real>("scalars", scalars, rows);
    p.ignore_index = ignore_index, p.shard = shard;
    p.smooths = smooths, p.tempers = tempers, p.caps = caps;
    p.unmasked = optional<Real>("unmasked", unmasked, each);
    p.scale = per_vmap_index<Real>("scale", scale, rows);
    p.d_loss = optional<Real>("d_loss", d_loss, each);
    p.d_log_sum = optional<Real>("d_log_sum", d_log_sum, each);
    p.loss = optional<Real>("loss", *loss, each);
    if ((p.row_max = optional<Real>("row_max", *row_max, each))) {
      p.log_sum = array<Real>("log_sum", *log_sum, each),
      p.target_sum = array<Real>("target_sum", *target_sum, each);
    }
    p.prediction = optional<int>("prediction", *prediction, each);
    p.gradient = parse_gradient<T>(*gradient, shape, rows);
    loss::cross_entropy(rows, p, stream);
  });
}

}  // namespace

// clang-format off
JAX_OPS_HANDLER(cross_entropy, run,
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>()
    .Attr<int>("timeout").Attr<int64_t>("ignore_index").Attr<bool>("smooths")
    .Attr<bool>("tempers").Attr<bool>("caps").Attr<bool>("shard"))
// clang-format on

}  // namespace jax_ops
