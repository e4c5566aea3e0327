// The XLA handlers of the causal convolution. jax_ops/_src/causal_conv/cuda.py makes their calls.

#include "causal_conv/causal_conv.h"
#include "jax_ops/handler.h"

namespace jax_ops {
namespace {

// What both passes take. The last three buffers may be empty.
struct Operands {
  Buffer x, kernel, bias, ids, state;
  Shape x_shape = shape_of(x, 4);
  int64_t vmap_size = x_shape[0], batch = x_shape[1], steps = x_shape[2], channels = x_shape[3];
  int64_t taps = shape_of(kernel, 3)[1];
  Shape kernel_shape = {vmap_size, taps, channels}, bias_shape = {vmap_size, channels};
  Shape state_shape = {vmap_size, batch, taps - 1, channels};

  template <typename T>
  causal::Problem<T> problem(std::string_view activation) const {
    require(x.element_count() > 0 && taps > 0, "x or the kernel is empty");
    require(std::max({steps, channels, taps}) <= causal::kMaxSize, "an axis is too long");
    causal::Problem<T> p{activations::parse_name(activation), vmap_size, batch};
    p.steps = steps, p.channels = channels, p.taps = taps;
    p.x = array<T>("x", x, x_shape);
    p.kernel = array<Compute<T>>("kernel", kernel, kernel_shape);
    p.bias = optional<Compute<T>>("bias", bias, bias_shape);
    p.ids = optional<int32_t>("segment_ids", ids, {vmap_size, batch, steps});
    p.state = optional<T>("state", state, state_shape);
    return p;
  }
};

void forward(cudaStream_t stream, Buffer x, Buffer kernel, Buffer bias, Buffer ids, Buffer state,
             Output y, Output next_state, std::string_view activation) {
  const Operands in{x, kernel, bias, ids, state};
  dispatch_float(x, [&](auto zero) {
    using T = decltype(zero);
    causal::Problem<T> p = in.problem<T>(activation);
    p.y = array<T>("y", *y, in.x_shape);
    p.next_state = optional<T>("the next state", *next_state, in.state_shape);
    causal::convolve(p, stream);
  });
}

void backward(cudaStream_t stream, Buffer x, Buffer kernel, Buffer bias, Buffer ids, Buffer state,
              Buffer lengths, Buffer cotangent, Buffer d_next_state, Output d_x, Output d_kernel,
              Output d_bias, Output d_state, Output space, std::string_view activation) {
  const Operands in{x, kernel, bias, ids, state};
  dispatch_float(x, [&](auto zero) {
    using T = decltype(zero);
    using Real = Compute<T>;
    causal::Problem<T> p = in.problem<T>(activation);
    p.cotangent = array<T>("cotangent", cotangent, in.x_shape);
    p.d_next_state = optional<T>("the next state's cotangent", d_next_state, in.state_shape);
    p.lengths = optional<int32_t>("lengths", lengths, {in.vmap_size, in.batch});
    p.d_x = optional<T>("the gradient of x", *d_x, in.x_shape);
    p.d_kernel = optional<Real>("the gradient of kernel", *d_kernel, in.kernel_shape);
    p.d_bias = optional<Real>("the gradient of bias", *d_bias, in.bias_shape);
    p.d_state = optional<T>("the gradient of state", *d_state, in.state_shape);
    require(p.state || !p.d_state, "there is no state to take the gradient of");
    p.scratch_size = space->size_bytes() / sizeof(Real);
    p.scratch = scratch<Real>(*space, p.scratch_size);
    causal::convolve(p, stream);
  });
}

}  // namespace

// clang-format off
JAX_OPS_HANDLER(causal_conv_forward, forward,
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Ret<Buffer>().Ret<Buffer>()
    .Attr<std::string_view>("formula"))

JAX_OPS_HANDLER(causal_conv_backward, backward,
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>()
    .Attr<std::string_view>("formula"))
// clang-format on

}  // namespace jax_ops
