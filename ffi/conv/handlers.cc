// The XLA handlers of convolution. jax_ops/_src/conv/kernels.py makes their calls.

#include "common/attributes.h"
#include "conv/conv.h"

namespace jax_ops {

struct ConvOptions {
  WindowAxis z, y, x;
  int groups, filler_before, filler_after;
  bool transposed;
  // Each handler reads its own of the rest.
  bool tiled;
  int bundle, columns;
  bool by_source;
};

}  // namespace jax_ops

// clang-format off
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jax_ops::ConvOptions,
    StructMember<jax_ops::WindowAxis>("z"), StructMember<jax_ops::WindowAxis>("y"),
    StructMember<jax_ops::WindowAxis>("x"), StructMember<int>("groups"),
    StructMember<int>("filler_before"), StructMember<int>("filler_after"),
    StructMember<bool>("transposed"), StructMember<bool>("tiled"), StructMember<int>("bundle"),
    StructMember<int>("columns"), StructMember<bool>("by_source"));
// clang-format on

namespace jax_ops {
namespace {

// The buffers of `conv::Arrays`, which are empty where that has null.
struct Buffers {
  Buffer source, kernel, bias, opposite, target, gradient, space;

  const Buffer& other() const { return target.element_count() ? target : opposite; }

  void require_addressable() const {
    for (const Buffer& buffer : {source, other(), target.element_count() ? kernel : gradient}) {
      require(0 < buffer.element_count() && buffer.element_count() <= INT_MAX,
              "an array is empty or too large");
    }
  }

  conv::Problem problem(const ConvOptions& options) const {
    const Shape image = shape_of(options.transposed ? other() : source, 5);
    const int channels = image[4], outputs = shape_of(options.transposed ? source : other(), 5)[4];
    const int groups = options.groups, before = options.filler_before, after = options.filler_after;
    require(groups > 0 && channels % groups == 0 && outputs % groups == 0,
            "the groups do not suit the channels");
    require(before >= 0 && after >= 0, "the filler is negative");
    const Window window = parse_window(&image[1], options.z, options.y, options.x);
    return {window, image[0], channels, outputs, groups, options.transposed, {before, after}};
  }

  template <typename T>
  conv::Arrays<T> arrays(const conv::Problem& p) const {
    const Window& w = p.window;
    const Shape image{p.images, w.input[0], w.input[1], w.input[2], p.channels};
    const Shape features{p.images, w.output[0], w.output[1], w.output[2], p.outputs};
    const Shape weights{w.taps(), p.channels / p.groups, p.outputs};
    const Shape &from = p.transposed ? features : image, &to = p.transposed ? image : features;
    const int64_t bytes = space.size_bytes();
    return {array<T>("source", source, from),
            target.element_count() ? array<T>("kernel", kernel, weights) : nullptr,
            optional<Compute<T>>("bias", bias, {to[4]}),
            optional<T>("target", target, to),
            gradient.element_count() ? array<T>("opposite", opposite, to) : nullptr,
            optional<T>("gradient", gradient, weights),
            scratch<char>(space, bytes),
            bytes};
  }
};

void run_depthwise(cudaStream_t stream, Buffer source, Buffer kernel, Buffer bias, Buffer opposite,
                   Output target, Output gradient, Output space, ConvOptions options) {
  const Buffers buffers{source, kernel, bias, opposite, *target, *gradient, *space};
  buffers.require_addressable();
  const conv::Problem problem = buffers.problem(options);
  require(problem.groups == problem.channels, "the groups do not suit the channels");
  dispatch_float(source, [&](auto zero) {
    using T = decltype(zero);
    const auto arrays = buffers.arrays<T>(problem);
    (options.tiled ? conv::depthwise<T> : conv::depthwise_untiled<T>)(problem, arrays, stream);
    if (arrays.gradient) conv::mend_gradient(problem, arrays, stream);
  });
}

void run_narrow(cudaStream_t stream, Buffer source, Buffer kernel, Buffer bias, Buffer opposite,
                Output target, Output gradient, Output space, ConvOptions options) {
  const Buffers buffers{source, kernel, bias, opposite, *target, *gradient, *space};
  buffers.require_addressable();
  const conv::Problem problem = buffers.problem(options);
  dispatch<float, __half, __nv_bfloat16>(source, [&](auto zero) {
    const auto arrays = buffers.arrays<decltype(zero)>(problem);
    conv::narrow(problem, options.bundle, options.columns, arrays, stream);
    if (arrays.gradient) conv::mend_gradient(problem, arrays, stream);
  });
}

// Mends a result in place: the target, or the gradient if there is an opposite array. Either that
// or the kernel is empty, and stands in for the other result.
void run_mend(cudaStream_t stream, Buffer made, Buffer source, Buffer kernel, Buffer bias,
              Buffer opposite, Output result, Output space, ConvOptions options) {
  if (made.element_count() == 0 || source.element_count() == 0) return;  // A symbolic size was 0.
  // XLA does not always honour the alias. It can hand over a slice of an array without copying it.
  if (made.untyped_data() != result->untyped_data()) {
    check(cudaMemcpyAsync(result->untyped_data(), made.untyped_data(), made.size_bytes(),
                          cudaMemcpyDeviceToDevice, stream));
  }
  const bool to_gradient = opposite.element_count();
  const Buffer& target = to_gradient ? kernel : *result;
  const Buffer& gradient = to_gradient ? *result : opposite;
  const Buffers buffers{source, kernel, bias, opposite, target, gradient, *space};
  const conv::Problem problem = buffers.problem(options);
  dispatch_float(source, [&](auto zero) {
    const auto arrays = buffers.arrays<decltype(zero)>(problem);
    if (arrays.gradient) conv::mend_gradient(problem, arrays, stream);
    if (arrays.target) conv::mend_target(problem, options.by_source, arrays, stream);
  });
}

}  // namespace

// clang-format off
#define OPERANDS .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
#define RESULTS .Ret<Buffer>().Ret<Buffer>().Attrs<ConvOptions>()
JAX_OPS_HANDLER(depthwise_conv, run_depthwise, OPERANDS.Ret<Buffer>() RESULTS)
JAX_OPS_HANDLER(narrow_conv, run_narrow, OPERANDS.Ret<Buffer>() RESULTS)
JAX_OPS_HANDLER(mend_conv, run_mend, OPERANDS.Arg<Buffer>() RESULTS)
// clang-format on

}  // namespace jax_ops
