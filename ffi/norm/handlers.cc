// The XLA handlers of the norms. jax_ops/_src/norm/cuda.py makes their calls.

#include "jax_ops/handler.h"
#include "norm/norm.h"

namespace jax_ops::norm {

struct Options {
  int group;
  double epsilon, alpha;
};

}  // namespace jax_ops::norm

// clang-format off
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jax_ops::norm::Options,
    StructMember<int>("group"), StructMember<double>("epsilon"), StructMember<double>("alpha"));
// clang-format on

namespace jax_ops {
namespace {

using norm::Options;

// The buffers that both handlers take.
struct Shared {
  Buffer x, scale, bias, residual, shift, mean, variance, signs, scratch;
};

template <typename Real>
norm::Parameter<Real> parameter(const char* name, const Buffer& buffer, const norm::Layout& p) {
  if (buffer.element_count() == 0) return {};
  const int64_t rows = shape_of(buffer, 2)[0];
  require(p.instances % rows == 0, "the instances do not split among the parameters' rows");
  return {array<Real>(name, buffer, {rows, p.channels}), Divisor(p.instances / rows)};
}

template <typename T>
norm::Problem<T> parse(const Shared& buffers, std::string_view formula, Options options) {
  using Real = Compute<T>;
  const Shape shape = shape_of(buffers.x, 4);
  // Rows, and channels with their copies, are counted in 32 bits.
  require(buffers.x.element_count() > 0 && shape[0] <= INT_MAX &&
              shape[1] * shape[3] <= INT_MAX - (1 << 20) && shape[2] <= INT_MAX / (2 * kPack<T>),
          "x is empty or too large");
  require(options.group > 0 && shape[2] % options.group == 0, "the group does not divide x");
  norm::Problem<T> p{{shape[0], shape[1], int(shape[2]), int(shape[3]), options.group}};
  p.name = activations::parse_name(formula), p.alpha = options.alpha, p.epsilon = options.epsilon;
  p.x = array<T>("x", buffers.x, shape);
  p.residual = optional<T>("residual", buffers.residual, shape);
  p.scale = parameter<Real>("scale", buffers.scale, p);
  p.bias = parameter<Real>("bias", buffers.bias, p);
  p.shift = parameter<Real>("shift", buffers.shift, p);
  p.mean = optional<Real>("mean", buffers.mean, {p.instances, p.groups()});
  if (p.mean) p.variance = array<Real>("variance", buffers.variance, {p.instances, p.groups()});
  p.signs =
      optional<uint8_t>("signs", buffers.signs, {int64_t(buffers.x.element_count() / kPack<T>)});
  require(!p.signs || (p.inner > 1 ? p.inner : p.channels) % kPack<T> == 0,
          "signs need whole packs");
  const int64_t numbers = p.instances * p.channels * 4;
  p.parts = std::min<int64_t>(buffers.scratch.size_bytes() / (numbers * sizeof(Real)), 1 << 16);
  p.scratch = scratch<Real>(buffers.scratch, p.parts * numbers);
  return p;
}

void forward(cudaStream_t stream, Buffer x, Buffer scale, Buffer bias, Buffer residual,
             Buffer shift, Buffer mean, Buffer variance, Output y, Output new_mean,
             Output new_variance, Output signs, Output channel_means, Output room,
             std::string_view formula, Options options, bool add_last) {
  dispatch_float(x, [&](auto zero) {
    using T = decltype(zero);
    norm::Forward<T> p{parse<T>({x, scale, bias, residual, shift, mean, variance, *signs, *room},
                                formula, options)};
    const Shape statistics = {p.instances, p.groups()};
    p.add_last = add_last && p.residual;
    p.y = optional<T>("y", *y, shape_of(x, 4));
    if ((p.new_mean = optional<Compute<T>>("the new mean", *new_mean, statistics))) {
      p.new_variance = array<Compute<T>>("the new variance", *new_variance, statistics);
      p.channel_means =
          optional<Compute<T>>("the channels' means", *channel_means, {p.instances, p.channels});
      require(p.parts >= kPack<T>, "the scratch buffer is too small");
    }
    norm::forward(p, stream);
  });
}

void backward(cudaStream_t stream, Buffer x, Buffer scale, Buffer bias, Buffer residual,
              Buffer shift, Buffer mean, Buffer variance, Buffer signs, Buffer cotangent,
              Buffer d_mean, Buffer d_variance, Output d_x, Output d_scale, Output d_bias,
              Output d_residual, Output room, std::string_view formula, Options options,
              bool fixed) {
  dispatch_float(x, [&](auto zero) {
    using T = decltype(zero);
    using Real = Compute<T>;
    norm::Backward<T> p{parse<T>({x, scale, bias, residual, shift, mean, variance, signs, *room},
                                 formula, options)};
    const Shape shape = shape_of(x, 4), statistics = {p.instances, p.groups()};
    p.fixed = fixed;
    p.cotangent = array<T>("cotangent", cotangent, shape);
    p.d_mean = optional<Real>("the mean's cotangent", d_mean, statistics);
    p.d_variance = optional<Real>("the variance's cotangent", d_variance, statistics);
    p.d_x = optional<T>("the gradient of x", *d_x, shape);
    p.d_residual = optional<T>("the residual's gradient", *d_residual, shape);
    if ((p.d_bias = optional<Real>("the bias's gradient", *d_bias, {p.instances, p.channels}))) {
      p.d_scale = array<Real>("the scale's gradient", *d_scale, {p.instances, p.channels});
      require(p.parts >= kPack<T>, "the scratch buffer is too small");
    }
    require(fixed ? !(p.d_bias && (p.d_mean || p.d_variance)) : p.d_bias != nullptr,
            "the sums are missing, or come with cotangents of fixed statistics");
    norm::backward(p, stream);
  });
}

}  // namespace

// clang-format off
JAX_OPS_HANDLER(norm_forward, forward,
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>()
    .Attr<std::string_view>("formula").Attr<Options>("options").Attr<bool>("add_last"))

JAX_OPS_HANDLER(norm_backward, backward,
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>()
    .Attr<std::string_view>("formula").Attr<Options>("options").Attr<bool>("fixed"))
// clang-format on

}  // namespace jax_ops
