// The XLA handlers of the hinge family. jax_ops/hinge/kernels.py makes their calls.

#include "common/handler.h"
#include "hinge/hinge.h"

namespace jax_ops {
namespace {

using hinge::Problem;

struct Operands {
  Buffer x, thresholds, ordinals, weights, table;
  Integers window;
  bool fern, channels_last;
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
  p.groups = shape_of(result, 7)[0];
  for (const Buffer* operand : {&in.x, &in.thresholds, &in.ordinals, &in.weights}) {
    const auto shape = operand->dimensions();
    if (p.groups == 1 && shape.size() > 0) p.groups = shape[0];  // All may share a cotangent.
  }
  p.images = x[1];
  p.channels = channels;
  p.outputs = outputs;
  p.fan_in = fan_in;
  p.fan_out = outputs / (channels / fan_in);
  p.extra = extra;
  p.depth = ceil_log2(weights[3]);
  require(1 <= p.depth && p.depth <= hinge::kMaxDepth, "the depth is out of range");
  p.fern = in.fern;
  p.channels_last = in.channels_last;
  p.window = parse_window(&x[3], in.window);

  const Shape nodes = {outputs, fan_in, p.nodes()};
  p.x = grouped<const Real>("x", in.x, p.groups, inner_shape(in.x));
  p.thresholds = grouped<const Real>("thresholds", in.thresholds, p.groups, nodes);
  p.ordinals = grouped<const int>("ordinals", in.ordinals, p.groups, nodes);
  p.weights =
      grouped<const Real>("weights", in.weights, p.groups, {outputs, fan_in, p.leaves(), extra});
  const bool shared = !p.thresholds.stride && !p.ordinals.stride;
  const int64_t slots = p.trees() * p.slots();
  p.table = {scratch<hinge::Node<Real>>(in.table, slots * (shared ? p.groups > 0 : p.groups)),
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
             Output y, Output table, Integers window, bool fern, bool channels_last) {
  dispatch<float, double>(x, [&](auto zero) {
    using Real = decltype(zero);
    const auto p =
        parse<Real>({x, thresholds, ordinals, weights, *table, window, fern, channels_last}, *y);
    hinge::forward(p, grouped<Real>("y", *y, p.groups, result_shape(p)), stream);
  });
}

void backward(cudaStream_t stream, Buffer x, Buffer thresholds, Buffer ordinals, Buffer weights,
              Buffer cotangent, Output d_x, Output d_thresholds, Output d_weights, Output table,
              Output sums, Integers window, bool fern, bool channels_last, bool deterministic) {
  dispatch<float, double>(x, [&](auto zero) {
    using Real = decltype(zero);
    const auto p = parse<Real>(
        {x, thresholds, ordinals, weights, *table, window, fern, channels_last}, cotangent);
    int64_t used = 0;
    const auto sink = [&](const char* name, const Buffer& gradient, const Buffer& of,
                          bool has_sums) {
      const int64_t count = gradient.element_count(), start = used;
      if (count == 0) return Sink<Real>{};
      if (has_sums) used += count;
      return Sink<Real>{grouped<Real>(name, gradient, p.groups, inner_shape(of)), count,
                        has_sums ? scratch<int64_t>(*sums, used) + start : nullptr};
    };
    hinge::backward<Real>(
        p,
        {grouped<const Real>("cotangent", cotangent, p.groups, result_shape(p)),
         sink("d_x", *d_x, x, deterministic), sink("d_thresholds", *d_thresholds, thresholds, true),
         sink("d_weights", *d_weights, weights, true)},
        deterministic, stream);
  });
}

}  // namespace

// clang-format off
JAX_OPS_HANDLER(hinge_forward, forward,
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Ret<Buffer>().Ret<Buffer>()
    .Attr<Integers>("window").Attr<bool>("fern").Attr<bool>("channels_last"))

JAX_OPS_HANDLER(hinge_backward, backward,
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>()
    .Attr<Integers>("window").Attr<bool>("fern").Attr<bool>("channels_last")
    .Attr<bool>("deterministic"))
// clang-format on

}  // namespace jax_ops
