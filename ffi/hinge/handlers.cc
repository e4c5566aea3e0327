// The XLA handlers of the hinge ops. jax_ops/_src/hinge/cuda.py makes their calls.

#include "common/attributes.h"
#include "hinge/hinge.h"

namespace jax_ops {

struct HingeOptions {
  WindowAxis z, y, x;
  bool fern, channels_last, planar, deterministic;
};

}  // namespace jax_ops

// clang-format off
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jax_ops::HingeOptions,
    StructMember<jax_ops::WindowAxis>("z"), StructMember<jax_ops::WindowAxis>("y"),
    StructMember<jax_ops::WindowAxis>("x"), StructMember<bool>("fern"),
    StructMember<bool>("channels_last"), StructMember<bool>("planar"),
    StructMember<bool>("deterministic"));
// clang-format on

namespace jax_ops {
namespace {

using hinge::MixedForest;
using hinge::Problem;

struct Operands {
  Buffer x, thresholds, ordinals, weights, table;
};

Shape inner_shape(const Buffer& buffer) {
  return Shape(buffer.dimensions().begin() + 1, buffer.dimensions().end());
}

// The length of the vmap axis. Any of the arrays may be shared, a cotangent too.
int64_t vmap_size_of(std::initializer_list<Buffer> arrays) {
  for (const Buffer& array : arrays) {
    const auto shape = array.dimensions();
    if (shape.size() > 0 && shape[0] != 1) return shape[0];
  }
  return 1;
}

template <typename Real>
hinge::Trees<Real> parse_trees(const Operands& in, int64_t vmap_size, bool fern) {
  const Shape weights = shape_of(in.weights, 5);
  const int64_t outputs = weights[1], fan_in = weights[2], extra = weights[4];
  require(std::max({outputs, fan_in, extra}) <= INT_MAX, "too many trees, or too large a leaf");

  hinge::Trees<Real> p;
  p.vmap_size = vmap_size;
  p.outputs = outputs;
  p.fan_in = fan_in;
  p.extra = extra;
  p.depth = ceil_log2(weights[3]);
  require(1 <= p.depth && p.depth <= hinge::kMaxDepth, "the depth is out of range");
  p.fern = fern;

  const Shape nodes = {outputs, fan_in, p.nodes()};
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
Problem<Real> parse(const Operands& in, const HingeOptions& options, const Buffer& result) {
  const Shape x = shape_of(in.x, 6);
  const int64_t vmap_size = vmap_size_of({result, in.x, in.thresholds, in.ordinals, in.weights});
  Problem<Real> p{parse_trees<Real>(in, vmap_size, options.fern)};
  require(options.planar || options.channels_last, "a planar result needs planar x");
  const int64_t channels = x[options.planar ? 2 : 5];
  require(channels <= INT_MAX, "too many channels");
  require(channels > 0 && p.fan_in > 0 && channels % p.fan_in == 0 &&
              p.outputs % (channels / p.fan_in) == 0,
          "the channels do not split into groups");
  p.images = x[1];
  p.channels = channels;
  p.fan_out = p.outputs / (channels / p.fan_in);
  p.channels_last = options.channels_last;
  p.planar = options.planar;
  p.window = parse_window(&x[p.planar ? 3 : 2], options.z, options.y, options.x);
  for (int a = 0; a < 3; ++a) p.output_axes[a] = Radix(p.window.output[a]);
  p.x = mapped<const Real>("x", in.x, p.vmap_size, inner_shape(in.x));
  return p;
}

template <typename Real>
MixedForest<Real> parse_mixed(const Operands& in, const Buffer& mix, bool fern,
                              const Buffer& result) {
  const Shape x = shape_of(in.x, 3);
  const int64_t channels = x[1], mixes = shape_of(mix, 3)[2];
  const int64_t vmap_size =
      vmap_size_of({result, in.x, in.thresholds, in.ordinals, in.weights, mix});
  MixedForest<Real> p{parse_trees<Real>(in, vmap_size, fern)};
  require(p.fan_in == 1, "a forest has one tree for each output");
  require(std::min<int64_t>({vmap_size, x[2], channels, mixes, p.outputs, p.extra}) > 0,
          "an array is empty");
  require(std::max(channels, mixes) <= INT_MAX && mixes * p.extra <= INT_MAX,
          "too many channels, or too large a result for a pixel");
  p.pixels = x[2];
  p.channels = channels;
  p.mixes = mixes;
  p.x = mapped<const Real>("x", in.x, vmap_size, inner_shape(in.x));
  p.mix = mapped<const Real>("mix", mix, vmap_size, {p.outputs, mixes});
  return p;
}

// Makes the accumulators of a backward pass, and deals the scratch space of their sums out to them.
template <typename Real>
struct Accumulators {
  const Buffer& sums;
  int64_t vmap_size, used = 0;

  Accumulator<Real> operator()(const char* name, const Buffer& gradient, const Buffer& of,
                               bool has_sums = true) {
    const int64_t count = gradient.element_count(), start = used;
    if (count == 0) return {};
    if (has_sums) used += count;
    return {mapped<Real>(name, gradient, vmap_size, inner_shape(of)), count,
            has_sums ? scratch<int64_t>(sums, used) + start : nullptr};
  }
};

template <typename Real>
Shape result_shape(const Problem<Real>& p) {
  const int* out = p.window.output;
  return p.channels_last ? Shape{p.images, out[0], out[1], out[2], p.outputs, p.extra}
                         : Shape{p.images, p.outputs, out[0], out[1], out[2], p.extra};
}

template <typename Real>
hinge::Workspace<Real> workspace(const Buffer& buffer) {
  const int64_t room = buffer.size_bytes() / sizeof(Real);
  return {scratch<Real>(buffer, room), room};
}

void forward(cudaStream_t stream, Buffer x, Buffer thresholds, Buffer ordinals, Buffer weights,
             Output y, Output table, Output sums, HingeOptions options) {
  dispatch<float, double>(x, [&](auto zero) {
    using Real = decltype(zero);
    const auto p = parse<Real>({x, thresholds, ordinals, weights, *table}, options, *y);
    hinge::forward(p, mapped<Real>("y", *y, p.vmap_size, result_shape(p)), workspace<Real>(*sums),
                   stream);
  });
}

void backward(cudaStream_t stream, Buffer x, Buffer thresholds, Buffer ordinals, Buffer weights,
              Buffer cotangent, Output d_x, Output d_thresholds, Output d_weights, Output table,
              Output sums, HingeOptions options) {
  const bool deterministic = options.deterministic;
  dispatch<float, double>(x, [&](auto zero) {
    using Real = decltype(zero);
    const auto p = parse<Real>({x, thresholds, ordinals, weights, *table}, options, cotangent);
    Accumulators<Real> accumulator{*sums, p.vmap_size};
    hinge::backward<Real>(p,
                          {mapped<const Real>("cotangent", cotangent, p.vmap_size, result_shape(p)),
                           accumulator("d_x", *d_x, x, deterministic),
                           accumulator("d_thresholds", *d_thresholds, thresholds),
                           accumulator("d_weights", *d_weights, weights)},
                          deterministic, workspace<Real>(*sums), stream);
  });
}

void mix_forward(cudaStream_t stream, Buffer x, Buffer thresholds, Buffer ordinals, Buffer weights,
                 Buffer mix, Output y, Output table, bool fern) {
  dispatch<float, double>(x, [&](auto zero) {
    using Real = decltype(zero);
    const auto p = parse_mixed<Real>({x, thresholds, ordinals, weights, *table}, mix, fern, *y);
    const int64_t parts = shape_of(*y, 5)[1];
    require(1 <= parts && parts <= p.outputs, "each part of y needs a tree");
    const Shape shape = {parts, p.pixels, p.mixes, p.extra};
    hinge::forward(p, mapped<Real>("y", *y, p.vmap_size, shape), parts, stream);
  });
}

void mix_backward(cudaStream_t stream, Buffer x, Buffer thresholds, Buffer ordinals, Buffer weights,
                  Buffer mix, Buffer cotangent, Output d_x, Output d_thresholds, Output d_weights,
                  Output d_mix, Output table, Output sums, bool fern, bool deterministic) {
  dispatch<float, double>(x, [&](auto zero) {
    using Real = decltype(zero);
    const auto p =
        parse_mixed<Real>({x, thresholds, ordinals, weights, *table}, mix, fern, cotangent);
    const Shape shape = {p.mixes, p.extra, p.pixels};
    Accumulators<Real> accumulator{*sums, p.vmap_size};
    const hinge::MixedGradients<Real> gradients{
        {mapped<const Real>("cotangent", cotangent, p.vmap_size, shape),
         accumulator("d_x", *d_x, x, deterministic),
         accumulator("d_thresholds", *d_thresholds, thresholds),
         accumulator("d_weights", *d_weights, weights)},
        accumulator("d_mix", *d_mix, mix)};
    hinge::backward(p, gradients, deterministic, stream);
  });
}

}  // namespace

// clang-format off
JAX_OPS_HANDLER(hinge_forward, forward,
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Ret<Buffer>().Ret<Buffer>().Ret<Buffer>()
    .Attrs<HingeOptions>())

JAX_OPS_HANDLER(hinge_backward, backward,
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>()
    .Attrs<HingeOptions>())

JAX_OPS_HANDLER(hinge_mix_forward, mix_forward,
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Ret<Buffer>().Ret<Buffer>()
    .Attr<bool>("fern"))

JAX_OPS_HANDLER(hinge_mix_backward, mix_backward,
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>()
    .Attr<bool>("fern").Attr<bool>("deterministic"))
// clang-format on

}  // namespace jax_ops
