// The attributes that handlers of several ops share: windows, and the rows of rows.cuh.
#pragma once

#include "common/tiling.h"
#include "common/window.h"
#include "jax_ops/handler.h"

namespace jax_ops {

struct WindowAxis {
  int size, stride, dilation, low, high;  // The last two are the padding.
};

// `input` is the image's size along each axis.
inline Window parse_window(const int64_t* input, WindowAxis z, WindowAxis y, WindowAxis x) {
  const WindowAxis axes[] = {z, y, x};
  Window window;
  int64_t taps = 1;
  for (int a = 0; a < 3; ++a) {
    const auto [size, stride, dilation, low, high] = axes[a];
    require(size > 0 && stride > 0 && dilation > 0 && low >= 0 && high >= 0,
            "the window holds a number out of range");
    const int64_t padded = low + input[a] + high, span = (size - 1) * int64_t{dilation} + 1;
    taps *= size;
    require(span <= padded, "the window is larger than the padded input");
    require(padded <= INT_MAX && taps <= INT_MAX, "the window or the input is too large");
    window.input[a] = input[a];
    window.output[a] = (padded - span) / stride + 1;
    window.size[a] = size;
    window.stride[a] = stride;
    window.dilation[a] = dilation;
    window.low[a] = low;
  }
  window.by_height = Divisor(window.size[1]);
  window.by_width = Divisor(window.size[2]);
  return window;
}

// `shape` is (outer, classes, inner).
inline Rows parse_rows(const Shape& shape, int timeout, const Buffer& states) {
  constexpr int64_t kMaxClasses = INT_MAX - (1 << 16);  // A thread's classes may end past its row.
  require(0 < shape[1] && shape[1] <= kMaxClasses, "the number of classes is out of range");
  const int64_t bytes = states.size_bytes();
  return {shape[0], shape[1], shape[2], timeout, scratch<char>(states, bytes), bytes};
}

// The logits' gradient, or null. That of float32 logits may be bfloat16, which `rows` then notes.
template <typename T>
T* parse_gradient(const Buffer& gradient, const Shape& shape, Rows& rows) {
  rows.narrows = std::is_same_v<T, float> && gradient.element_type() == ffi::BF16;
  if (!rows.narrows) return optional<T>("gradient", gradient, shape);
  return reinterpret_cast<T*>(optional<__nv_bfloat16>("gradient", gradient, shape));
}

template <>
inline constexpr ffi::DataType kDataType<bool> = ffi::PRED;

// From a buffer of shape (n, values), where n is 1, the vmap size or the number of rows, or an
// empty one. T is made of those values.
template <typename T, typename Value = T>
PerVmapIndex<T> per_vmap_index(const char* name, const Buffer& buffer, const Rows& rows,
                               int64_t count = 1) {
  if (buffer.element_count() == 0) return {};
  const int64_t size = shape_of(buffer, 2)[0], values = count * sizeof(T) / sizeof(Value);
  const int64_t all = rows.outer * rows.inner;
  require(all % size == 0, "the rows do not split along the vmap axis");
  const auto* data = reinterpret_cast<const T*>(array<Value>(name, buffer, {size, values}));
  return {data, count, size > 1 ? all / size : 0};
}

}  // namespace jax_ops

// clang-format off
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jax_ops::WindowAxis,
    StructMember<int>("size"), StructMember<int>("stride"), StructMember<int>("dilation"),
    StructMember<int>("low"), StructMember<int>("high"));
// clang-format on
