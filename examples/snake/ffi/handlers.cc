// The XLA handlers of Snake. They check the buffers, and choose the launcher for their dtype.

#include <jax_ops/handler.h>

#include "snake.h"

namespace {

using jax_ops::array;
using jax_ops::Buffer;
using jax_ops::Compute;
using jax_ops::Output;
using jax_ops::Shape;

template <typename T>
snake::Problem<T> parse(const Buffer& x, const Buffer& alpha, double epsilon) {
  const Shape shape = jax_ops::shape_of(x, 3);
  snake::Problem<T> problem{shape[0], shape[1], shape[2], static_cast<Compute<T>>(epsilon)};
  problem.x = array<T>("x", x, shape);
  problem.alpha = array<Compute<T>>("alpha", alpha, {shape[0], shape[2]});
  return problem;
}

void forward(cudaStream_t stream, Buffer x, Buffer alpha, Output y, double epsilon) {
  const Shape shape = jax_ops::shape_of(x, 3);
  jax_ops::dispatch_float(x, [&](auto zero) {
    using T = decltype(zero);
    snake::forward(parse<T>(x, alpha, epsilon), array<T>("y", *y, shape), stream);
  });
}

void backward(cudaStream_t stream, Buffer x, Buffer alpha, Buffer cotangent, Output d_x,
              Output d_alpha, double epsilon) {
  const Shape shape = jax_ops::shape_of(x, 3);
  const int64_t bands = jax_ops::shape_of(*d_alpha, 3)[1];
  jax_ops::require(bands > 0, "d_alpha needs at least one band");
  jax_ops::dispatch_float(x, [&](auto zero) {
    using T = decltype(zero);
    snake::backward(parse<T>(x, alpha, epsilon), array<T>("cotangent", cotangent, shape),
                    array<T>("d_x", *d_x, shape),
                    array<Compute<T>>("d_alpha", *d_alpha, {shape[0], bands, shape[2]}), bands,
                    stream);
  });
}

}  // namespace

// clang-format off
extern "C" JAX_OPS_HANDLER(snake_forward, forward,
    .Arg<Buffer>().Arg<Buffer>()
    .Ret<Buffer>()
    .Attr<double>("epsilon"))

extern "C" JAX_OPS_HANDLER(snake_backward, backward,
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Ret<Buffer>().Ret<Buffer>()
    .Attr<double>("epsilon"))
    // clang-format on
