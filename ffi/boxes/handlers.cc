// The XLA handler of non-maximum suppression. jax_ops/_src/boxes/cuda.py makes its call.

#include "boxes/boxes.h"
#include "jax_ops/handler.h"

namespace jax_ops {
namespace {

boxes::Scratch all_of(const Buffer& buffer) {
  return {scratch<char>(buffer, buffer.size_bytes()), buffer.size_bytes()};
}

void sort_and_suppress(cudaStream_t stream, Buffer corners, Buffer scores, Buffer thresholds,
                       Buffer classes, Output indices, Output sorted, Output runs, Output kept) {
  const Shape shape = shape_of(scores, 2);
  const int64_t images = shape[0], count = shape[1];
  const int64_t max_output = shape_of(*indices, 2)[1], words = shape_of(classes, 3)[2];
  require(0 < images && 0 < count && count <= INT_MAX, "there are no images or boxes, or too many");
  require(0 < max_output && max_output <= INT_MAX, "max_output is out of range");
  require(words <= 2, "a class has more than 64 bits");

  int* order = array<int>("the order", *sorted, shape);
  dispatch<float, double>(scores, [&](auto zero) {
    boxes::sort(array<decltype(zero)>("scores", scores, shape), images, count, all_of(*runs), order,
                stream);
  });
  dispatch<float, double>(corners, [&](auto zero) {
    using Real = decltype(zero);
    boxes::Problem<Real> p{images};
    p.boxes = count, p.max_output = max_output, p.class_words = words, p.order = order;
    p.corners = array<Real>("boxes", corners, {images, count, 4});
    p.classes = array<int>("classes", classes, {images, count, words});
    p.thresholds = array<Real>("iou_threshold", thresholds, {images});
    p.indices = array<int>("indices", *indices, {images, max_output});
    boxes::suppress(p, all_of(*kept), stream);
  });
}

}  // namespace

// clang-format off
JAX_OPS_HANDLER(nms, sort_and_suppress,
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
    .Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>())
// clang-format on

}  // namespace jax_ops
