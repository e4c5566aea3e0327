// The XLA handler of cross entropy. jax_ops/_src/cross_entropy/cuda.py makes its calls.

#include "common/attributes.h"
#include "cross_entropy/cross_entropy.h"

namespace jax_ops {

struct LossOptions {
  int64_t ignore_index;
  double smoothing, z_loss, softcap;
  bool shard;
};

}  // namespace jax_ops

// clang-format off
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jax_ops::LossOptions,
    StructMember<int64_t>("ignore_index"), StructMember<double>("smoothing"),
    StructMember<double>("z_loss"), StructMember<double>("softcap"), StructMember<bool>("shard"));
// clang-format on

namespace jax_ops {
namespace {

void run(cudaStream_t stream, Buffer logits, Buffer labels, Buffer weights, Buffer class_weights,
         Buffer limit, Buffer unmasked, Buffer scale, Buffer d_loss, Buffer d_log_sum, Output loss,
         Output log_sum, Output target_sum, Output row_max, Output prediction, Output gradient,
         Output states, int timeout, int64_t vmap_size, LossOptions options) {
  const Shape shape = shape_of(logits, 3), rows = {shape[0], shape[2]};
  if (logits.element_count() == 0) return;
  require(vmap_size > 0 && shape[0] % vmap_size == 0, "the rows do not split along the vmap axis");
  dispatch_float(logits, [&](auto zero) {
    using T = decltype(zero);
    using Real = Compute<T>;
    loss::Problem<T> p{};
    p.vmap_rows = shape[0] / vmap_size * shape[2];
    p.logits = array<T>("logits", logits, shape);
    if (labels.element_type() == ffi::S32) {
      p.labels = array<int>("labels", labels, rows);
    } else if (labels.element_type() == kDataType<Real>) {
      p.probabilities = array<Real>("labels", labels, shape);
    } else {
      p.narrow_probabilities = array<T>("labels", labels, shape);
    }
    p.weights = optional<Real>("weights", weights, rows);
    if (class_weights.element_count()) {
      p.class_weights = mapped<const Real>("class_weights", class_weights, vmap_size, {shape[1]});
    }
    if (limit.element_count()) p.limit = mapped<const int>("limit", limit, vmap_size, {});
    if (scale.element_count()) p.scale = mapped<const Real>("scale", scale, vmap_size, {});
    p.ignore_index = options.ignore_index, p.shard = options.shard;
    p.smoothing = options.smoothing, p.z_loss = options.z_loss, p.softcap = options.softcap;
    p.unmasked = optional<Real>("unmasked", unmasked, rows);
    p.d_loss = optional<Real>("d_loss", d_loss, rows);
    p.d_log_sum = optional<Real>("d_log_sum", d_log_sum, rows);
    p.loss = optional<Real>("loss", *loss, rows);
    if ((p.row_max = optional<Real>("row_max", *row_max, rows))) {
      p.log_sum = array<Real>("log_sum", *log_sum, rows),
      p.target_sum = array<Real>("target_sum", *target_sum, rows);
    }
    p.prediction = optional<int>("prediction", *prediction, rows);
    p.gradient = optional<T>("gradient", *gradient, shape);
    loss::cross_entropy(parse_rows(shape, timeout, *states), p, stream);
  });
}

}  // namespace

// clang-format off
JAX_OPS_HANDLER(cross_entropy, run,
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>()
    .Attr<int>("timeout").Attr<int64_t>("vmap_size").Attr<LossOptions>("options"))
// clang-format on

}  // namespace jax_ops
