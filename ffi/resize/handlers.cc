// The XLA handler of resizing and of its adjoint. jax_ops/_src/resize/cuda.py makes its calls.

#include "jax_ops/handler.h"
#include "resize/resize.h"

namespace jax_ops {
namespace {

// The identity has an empty `first`.
template <typename Real>
banded::Band<Real> parse_band(const Buffer& first, const Buffer& weights, int64_t rows,
                              int64_t columns) {
  if (first.element_count() == 0) {
    require(rows == columns, "an axis without a matrix changes its size");
    return {nullptr, array<Real>("weights", weights, {1, 1}), 1, 0};
  }
  const int64_t taps = shape_of(weights, 2)[1];
  require(std::max({rows, columns, taps}) <= INT_MAX / 2, "an axis is too long");
  return {array<int>("first", first, {rows}), array<Real>("weights", weights, {rows, taps}),
          static_cast<int>(taps), static_cast<int>(taps)};
}

void run(cudaStream_t stream, Buffer source, Buffer z_first, Buffer z_weights, Buffer y_first,
         Buffer y_weights, Buffer x_first, Buffer x_weights, Buffer transposed_first,
         Buffer transposed_weights, Output target) {
  const Shape from = shape_of(source, 5), to = shape_of(*target, 5);
  if (target->element_count() == 0) return;
  require(from[0] == to[0] && from[4] == to[4], "the images or the channels differ");
  require(source.element_count() > 0, "the source is empty");
  require(std::max({from[1], from[2], from[3] * from[4], to[3] * to[4]}) <= INT_MAX,
          "a row is too long");
  dispatch_float(source, [&](auto zero) {
    using T = decltype(zero);
    using Real = Compute<T>;
    banded::Problem<T> p{array<T>("source", source, from)};
    if (target->element_type() == source.element_type()) {
      p.target = array<T>("target", *target, to);
    } else {
      p.wide_target = array<Real>("target", *target, to);
    }
    p.images = from[0], p.channels = from[4];
    std::copy_n(&from[1], 3, p.from), std::copy_n(&to[1], 3, p.to);
    p.z = parse_band<Real>(z_first, z_weights, to[1], from[1]);
    p.y = parse_band<Real>(y_first, y_weights, to[2], from[2]);
    p.x = parse_band<Real>(x_first, x_weights, to[3], from[3]);
    p.y_transposed = parse_band<Real>(transposed_first, transposed_weights, from[2], to[2]);
    banded::resample(p, stream);
  });
}

}  // namespace

// clang-format off
JAX_OPS_HANDLER(resize, run,
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>())
// clang-format on

}  // namespace jax_ops
