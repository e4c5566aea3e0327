// The XLA handlers of the activations. jax_ops/_src/activations/cuda.py makes their calls.
//
// Each serves both passes: without a cotangent it runs the forward one.

#include "activations/activations.h"
#include "common/attributes.h"

// clang-format off
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jax_ops::activations::ScaleBiasTile,
    StructMember<int>("row"), StructMember<int>("width"), StructMember<int>("height"),
    StructMember<int>("depth"));

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jax_ops::activations::Normalization,
    StructMember<bool>("softmax"), StructMember<bool>("subtract_max"),
    StructMember<bool>("darknet"));
// clang-format on

namespace jax_ops {
namespace {

using activations::Normalization;
using activations::parse_name;
using activations::ScaleBiasTile;

// `a` is (runs, 1, length), or (runs, 2, length) if it holds `b` too. `first` is the result or the
// gradient of `a`, and `second` the gradient of a separate `b`.
void elementwise(cudaStream_t stream, Buffer a, Buffer b, Buffer cotangent, Output first,
                 Output second, std::string_view name, double alpha) {
  const Shape shape = shape_of(a, 3), dense = {shape[0], 1, shape[2]};
  const bool split = shape[1] == 2;
  require(shape[1] == 1 || (split && b.element_count() == 0), "a has the wrong shape");
  dispatch_float(a, [&](auto zero) {
    using T = decltype(zero);
    activations::Elementwise<T> p{parse_name(name), Compute<T>(alpha), shape[0], shape[2],
                                  split ? shape[2] : 0};
    p.a = array<T>("a", a, shape);
    p.b = split ? p.a + p.length : optional<T>("b", b, shape);
    if ((p.cotangent = optional<T>("cotangent", cotangent, dense))) {
      p.d_a = optional<T>("the gradient of a", *first, shape);
      p.d_b = split && p.d_a ? p.d_a + p.length : optional<T>("the gradient of b", *second, dense);
      require(!split || p.d_a, "the gradient of a is missing");
    } else {
      p.result = array<T>("result", *first, dense);
    }
    activations::elementwise(p, stream);
  });
}

// `sums` has the number of bands in its shape, even where it has no arrays.
void scale_bias(cudaStream_t stream, Buffer x, Buffer scale, Buffer bias, Buffer cotangent,
                Output result, Output sums, std::string_view name, double alpha,
                ScaleBiasTile tile) {
  const Shape shape = shape_of(x, 2), parameters = {shape[0], shape_of(scale, 2)[1]};
  const int64_t size = shape[1], period = parameters[1], bands = shape_of(*sums, 4)[1];
  require(std::min({tile.row, tile.width, tile.height, tile.depth}) > 0 &&
              tile.row <= INT_MAX / 2 && tile.depth <= 1 << 16 &&
              int64_t{tile.width} * tile.height <= activations::kMaxScaleBiasThreads,
          "the tile is empty or too large");
  dispatch_float(x, [&](auto zero) {
    using T = decltype(zero);
    using Real = Compute<T>;
    require(period > 0 && tile.row % period == 0 && tile.row % kPack<T> == 0,
            "a row must be whole periods and whole packs");
    // An array may start inside a pack, so its last row may hold up to a pack more.
    const int64_t band = int64_t{tile.row} * tile.height * tile.depth;
    require(bands >= ceil_div(size + (size % kPack<T> ? kPack<T> : 0), band),
            "the bands do not cover the array");
    activations::ScaleBias<T> p{tile, parse_name(name), Real(alpha), shape[0], size, bands};
    p.period = period;
    p.x = array<T>("x", x, shape);
    p.scale = array<Real>("scale", scale, parameters),
    p.bias = array<Real>("bias", bias, parameters);
    p.cotangent = optional<T>("cotangent", cotangent, shape);
    p.result = optional<T>("result", *result, shape);
    p.sums = optional<Real>("sums", *sums, {p.count, bands, 2, p.row});
    activations::scale_bias(p, stream);
  });
}

void normalize(cudaStream_t stream, Buffer x, ffi::RemainingArgs more, Output result, Output states,
               int timeout, Normalization options) {
  const Shape shape = shape_of(x, 3);
  const auto cotangent = more.get<Buffer>(0);
  dispatch_float(x, [&](auto zero) {
    using T = decltype(zero);
    activations::normalize<T>(
        parse_rows(shape, timeout, *states), options, array<T>("x", x, shape),
        cotangent.has_value() ? array<T>("cotangent", *cotangent, shape) : nullptr,
        array<T>("result", *result, shape), stream);
  });
}

}  // namespace

// clang-format off
JAX_OPS_HANDLER(activation, elementwise,
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Ret<Buffer>().Ret<Buffer>()
    .Attr<std::string_view>("formula").Attr<double>("alpha"))

JAX_OPS_HANDLER(scale_bias_activation, scale_bias,
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Ret<Buffer>().Ret<Buffer>()
    .Attr<std::string_view>("formula").Attr<double>("alpha").Attr<ScaleBiasTile>("tile"))

JAX_OPS_HANDLER(normalize_channels, normalize,
    .Arg<Buffer>().RemainingArgs()
    .Ret<Buffer>().Ret<Buffer>()
    .Attr<int>("timeout").Attr<Normalization>("options"))
// clang-format on

}  // namespace jax_ops
