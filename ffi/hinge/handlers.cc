// The XLA handlers of the hinge ops. jax_ops/_src/hinge/cuda.py makes their calls.

#include "common/attributes.h"
#include "hinge/hinge.h"

namespace jax_ops {

struct HingeOptions {
  WindowAxis z, y, x;
  bool fern, channels_last, deterministic;
};

}  // namespace jax_ops

// clang-format off
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jax_ops::HingeOptions,
    StructMember<jax_ops::WindowAxis>("z"), StructMember<jax_ops::WindowAxis>("y"),
    StructMember<jax_ops::WindowAxis>("x"), StructMember<bool>("fern"),
    StructMember<bool>("channels_last"), StructMember<bool>("deterministic"));
// clang-format on

namespace jax_ops {
namespace {

using hinge::Problem;

struct Operands {
  Buffer x, thresholds, ordinals, weights, table;
  HingeOptions options;
};

Shape inner_shape(const Buffer& buffer) {
  return Shape(buffer.dimensions().begin() + 1, buffer.dimensions().end());
}

template <typename Real>
Problem<Real> parse(const Operands& in, const Buffer& result) {
  const Shape x = shape_of(in.x, 6), weights = shape_of(in.weights, 5);
  const int64_t channels = x[2], outputs = weights[1], fan_in = weights[2], extra = weights[4];
  require(std::max({channels, outputs, extra}) <= INT_MAX,
          "too many channels, or too large a leaf");
  require(
      channels > 0 && fan_in > 0 && channels % fan_in == 0 && outputs % (channels / fan_in) == 0,
      "the channels do not split into groups");

  Problem<Real> p;
  p.vmap_size = shape_of(result, 7)[0];
  for (const Buffer* operand : {&in.x, &in.thresholds, &in.ordinals, &in.weights}) {
    const auto shape = operand->dimensions();
    if (p.vmap_size == 1 && shape.size() > 0) p.vmap_size = shape[0];  // All may share a cotangent.
  }
  p.images = x[1];
  p.channels = channels;
  p.outputs = outputs;
  p.fan_in = fan_in;
  p.fan_out = outputs / (channels / fan_in);
  p.extra = extra;
  p.depth = ceil_log2(weights[3]);
  require(1 <= p.depth && p.depth <= hinge::kMaxDepth, "the depth is out of range");
  p.fern = in.options.fern;
  p.channels_last = in.options.channels_last;
  p.window = parse_window(&x[3], in.options.z, in.options.y, in.options.x);

  const Shape nodes = {outputs, fan_in, p.nodes()};
  p.x = mapped<const Real>("x", in.x, p.vmap_size, inner_shape(in.x));
  p.thresholds = mapped<const Real>("thresholds", in.thresholds, p.vmap_size, nodes);
  p.ordinals = mapped<const int>("ordinals", in.ordinals, p.vmap_size, nodes);
  p.weights =
      mapped<const Real>("weights", in.weights, p.vmap_size, {outputs, fan_in, p.leaves(), extra});
  const bool shared = !p.thresholds.stride && !p.ordinals.stride;
  const int64_t slots = p.trees() * p.slots();
  p.table = {scratch<hinge::Node<Real>>(in.table, slots * (shared ? p.vmap_size > 0 : p.vmap_size)),
             shared ? 0 : slots};
  return p;
}

template <typename Real>
Shape result_shape(const Problem<Real>& p) {
  const int* out = p.window.output;
  return p.channels_last ? Shape{p.images, out[0], out[1], out[2], p.outputs, p.extra}
                         : Shape{p.images, p.outputs, out[0], out[1], out[2], p.extra};
}

void forward(cudaStream_t stream, Buffer x, Buffer thresholds, Buffer ordinals, Buffer weights,
             Output y, Output table, HingeOptions options) {
  dispatch<float, double>(x, [&](auto zero) {
    using Real = decltype(zero);
    const auto p = parse<Real>({x, thresholds, ordinals, weights, *table, options}, *y);
    hinge::forward(p, mapped<Real>("y", *y, p.vmap_size, result_shape(p)), stream);
  });
}

void backward(cudaStream_t stream, Buffer x, Buffer thresholds, Buffer ordinals, Buffer weights,
              Buffer cotangent, Output d_x, Output d_thresholds, Output d_weights, Output table,
              Output sums, HingeOptions options) {
  const bool deterministic = options.deterministic;
  dispatch<float, double>(x, [&](auto zero) {
    using Real = decltype(zero);
    const auto p = parse<Real>({x, thresholds, ordinals, weights, *table, options}, cotangent);
    int64_t used = 0;
    const auto accumulator = [&](const char* name, const Buffer& gradient, const Buffer& of,
                                 bool has_sums) {
      const int64_t count = gradient.element_count(), start = used;
      if (count == 0) return Accumulator<Real>{};
      if (has_sums) used += count;
      return Accumulator<Real>{mapped<Real>(name, gradient, p.vmap_size, inner_shape(of)), count,
                               has_sums ? scratch<int64_t>(*sums, used) + start : nullptr};
    };
    hinge::backward<Real>(p,
                          {mapped<const Real>("cotangent", cotangent, p.vmap_size, result_shape(p)),
                           accumulator("d_x", *d_x, x, deterministic),
                           accumulator("d_thresholds", *d_thresholds, thresholds, true),
                           accumulator("d_weights", *d_weights, weights, true)},
                          deterministic, stream);
  });
}

}  // namespace

// clang-format off
JAX_OPS_HANDLER(hinge_forward, forward,
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Ret<Buffer>().Ret<Buffer>()
    .Attrs<HingeOptions>())

JAX_OPS_HANDLER(hinge_backward, backward,
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>()
    .Attrs<HingeOptions>())
// clang-format on

}  // namespace jax_ops
