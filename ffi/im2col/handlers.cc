// The XLA handlers of im2col and col2im. jax_ops/_src/im2col/cuda.py makes their calls.

#include "common/attributes.h"
#include "im2col/im2col.h"

namespace jax_ops {

struct Im2colOptions {
  WindowAxis z, y, x;
  bool planar;
};

}  // namespace jax_ops

// clang-format off
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jax_ops::Im2colOptions,
    StructMember<jax_ops::WindowAxis>("z"), StructMember<jax_ops::WindowAxis>("y"),
    StructMember<jax_ops::WindowAxis>("x"), StructMember<bool>("planar"));
// clang-format on

namespace jax_ops {
namespace {

// Calls run(problem, image, columns). Both arrays have three spatial axes.
template <typename Run>
void with_problem(const Buffer& image, const Buffer& columns, const Im2colOptions& options,
                  Run run) {
  const bool planar = options.planar;
  const Shape shape = shape_of(image, 5);
  const Window w = parse_window(&shape[1 + planar], options.z, options.y, options.x);
  const int64_t images = shape[0], channels = shape[planar ? 1 : 4];
  require(channels <= INT_MAX / w.taps(), "a patch is too large");
  require(image.element_count() > 0, "the image is empty");
  Shape expected = {images, w.output[0], w.output[1], w.output[2]};
  expected.insert(planar ? expected.begin() + 1 : expected.end(), channels * w.taps());
  dispatch_float(image, [&](auto zero) {
    using T = decltype(zero);
    run(columns::Problem{w, images, static_cast<int>(channels), planar},
        array<T>("image", image, shape), array<T>("columns", columns, expected));
  });
}

void unfold(cudaStream_t stream, Buffer image, Output columns, Im2colOptions options) {
  with_problem(image, *columns, options, [&](const auto& p, auto* from, auto* to) {
    columns::im2col(p, sizeof *from, from, to, stream);
  });
}

void fold(cudaStream_t stream, Buffer columns, Output image, Im2colOptions options) {
  with_problem(*image, columns, options,
               [&](const auto& p, auto* to, auto* from) { columns::col2im(p, from, to, stream); });
}

}  // namespace

// clang-format off
JAX_OPS_HANDLER(im2col, unfold,
    .Arg<Buffer>().Ret<Buffer>().Attrs<Im2colOptions>())

JAX_OPS_HANDLER(col2im, fold,
    .Arg<Buffer>().Ret<Buffer>().Attrs<Im2colOptions>())
// clang-format on

}  // namespace jax_ops
