// The XLA handler of depthwise convolution. jax_ops/_src/conv/depthwise.py makes its calls.

#include "common/attributes.h"
#include "conv/depthwise.h"

namespace jax_ops {

struct DepthwiseOptions {
  WindowAxis z, y, x;
  std::string_view wanted;  // "image", "kernel" or "features".
};

}  // namespace jax_ops

// clang-format off
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jax_ops::DepthwiseOptions,
    StructMember<jax_ops::WindowAxis>("z"), StructMember<jax_ops::WindowAxis>("y"),
    StructMember<jax_ops::WindowAxis>("x"), StructMember<std::string_view>("wanted"));
// clang-format on

namespace jax_ops {
namespace {

// Of the image, the kernel and the features, the wanted one is the result, and the other two are
// the operands in that order.
void run(cudaStream_t stream, Buffer first, Buffer second, Output result, Output partial_sums,
         DepthwiseOptions options) {
  const bool to_image = options.wanted == "image", to_features = options.wanted == "features";
  require(to_image || to_features || options.wanted == "kernel", "unknown pass");
  const Buffer& image = to_image ? *result : first;
  const Buffer& kernel = to_image ? first : to_features ? second : *result;
  const Buffer& features = to_features ? *result : second;
  for (const Buffer* buffer : {&image, &kernel, &features}) {
    require(0 < buffer->element_count() && buffer->element_count() <= INT_MAX,
            "an array is empty or too large");
  }
  const Shape pixels = shape_of(image, 5);
  const int64_t images = pixels[0], channels = pixels[4], outputs = shape_of(kernel, 2)[1];
  require(outputs % channels == 0, "the outputs are no multiple of the channels");
  const Window w = parse_window(&pixels[1], options.z, options.y, options.x);
  const depthwise::Problem p{w, images, static_cast<int>(channels),
                             static_cast<int>(outputs / channels)};
  dispatch_float(image, [&](auto zero) {
    using T = decltype(zero);
    using Real = Compute<T>;
    T* x = array<T>("image", image, pixels);
    Real* k = array<Real>("kernel", kernel, {w.taps(), outputs});
    T* y = array<T>("features", features, {images, w.output[0], w.output[1], w.output[2], outputs});
    if (to_features) return depthwise::features(p, x, k, y, stream);
    if (to_image) return depthwise::image(p, y, k, x, stream);
    const int64_t capacity = partial_sums->size_bytes() / kernel.size_bytes();
    Real* sums = scratch<Real>(*partial_sums, kernel.element_count());
    depthwise::kernel(p, x, y, k, sums, capacity, stream);
  });
}

}  // namespace

// clang-format off
JAX_OPS_HANDLER(depthwise_conv, run,
    .Arg<Buffer>().Arg<Buffer>()
    .Ret<Buffer>().Ret<Buffer>()
    .Attrs<DepthwiseOptions>())
// clang-format on

}  // namespace jax_ops
