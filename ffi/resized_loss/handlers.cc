// The XLA handler of cross entropy on resized logits. jax_ops/_src/resized_loss/cuda.py makes its
// calls.

#include "jax_ops/handler.h"
#include "resized_loss/resized_loss.h"

namespace jax_ops {
namespace {

// `places` holds each pixel's cell and then the cells' starts, and `blends` each pixel's weights,
// for one axis after another.
template <typename T>
void parse_axes(const Buffer& places, const Buffer& blends, const int64_t* cells,
                const int64_t* pixels, resized_loss::Problem<T>& p) {
  using Real = Compute<T>;
  const int64_t all = pixels[0] + pixels[1] + pixels[2];
  const int* place = array<int>("places", places, {all + cells[0] + cells[1] + cells[2] + 3});
  const auto* blend = reinterpret_cast<const Real(*)[2]>(array<Real>("blends", blends, {all, 2}));
  for (auto* axis : {&p.z, &p.y, &p.x}) {
    require(std::max(*cells, *pixels) <= INT_MAX / 2, "an axis is too long");
    *axis = {static_cast<int>(*cells), static_cast<int>(*pixels), place, place + *pixels, blend};
    place += *pixels + *cells++ + 1, blend += *pixels++;
  }
}

void run(cudaStream_t stream, Buffer logits, Buffer labels, Buffer places, Buffer blends,
         Buffer weights, Buffer class_weights, Buffer smoothing, Buffer scale, Buffer d_loss,
         Output gradient, Output loss, Output row_max, Output log_sum, Output prediction,
         Output slopes, Output even, int classes, int64_t ignore_index) {
  const Shape shape = shape_of(logits, 5), each = shape_of(labels, 4);
  const int64_t images = shape[0], pixels = labels.element_count();
  if (images == 0) return;
  require(each[0] == images && pixels > 0 && logits.element_count() > 0 && 0 < classes &&
              classes <= shape[4],
          "the shapes do not fit");
  require(shape[3] * shape[4] <= INT_MAX / 2, "a row of the logits is too long");
  dispatch_float(logits, [&](auto zero) {
    using T = decltype(zero);
    using Real = Compute<T>;
    resized_loss::Problem<T> p{images, classes};
    parse_axes(places, blends, &shape[1], &each[1], p);
    p.ignore_index = ignore_index;
    p.logits = array<T>("logits", logits, shape), p.pitch = shape[4];
    p.labels = array<int>("labels", labels, each);
    p.weights = optional<Real>("weights", weights, each);
    p.class_weights = optional<Real>("class_weights", class_weights, {images, classes});
    p.smoothing = optional<Real>("smoothing", smoothing, {images});
    p.loss = optional<Real>("loss", *loss, each);
    if ((p.prediction = optional<int>("prediction", *prediction, each))) {
      p.row_max = array<Real>("row_max", *row_max, each);
      p.log_sum = array<Real>("log_sum", *log_sum, each);
    }
    if ((p.gradient = optional<T>("gradient", *gradient, shape))) {
      p.d_loss = optional<Real>("d_loss", d_loss, each);
      if (!p.d_loss) p.scale = array<Real>("scale", scale, {images});
      p.slopes = scratch<resized_loss::Slope<Real>>(*slopes, pixels);
      if (p.smoothing) p.even = array<Real>("even", *even, each);
    }
    resized_loss::cross_entropy(p, stream);
  });
}

}  // namespace

// clang-format off
JAX_OPS_HANDLER(resized_cross_entropy, run,
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>()
    .Attr<int>("classes").Attr<int64_t>("ignore_index"))
// clang-format on

}  // namespace jax_ops
