// The XLA handlers of max_pool and avg_pool. jax_ops/_src/pool/cuda.py makes their calls.

#include "common/attributes.h"
#include "pool/pool.h"

namespace jax_ops {

struct PoolOptions {
  WindowAxis z, y, x;
  bool planar, count_include_pad;
};

}  // namespace jax_ops

// clang-format off
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jax_ops::PoolOptions,
    StructMember<jax_ops::WindowAxis>("z"), StructMember<jax_ops::WindowAxis>("y"),
    StructMember<jax_ops::WindowAxis>("x"), StructMember<bool>("planar"),
    StructMember<bool>("count_include_pad"));
// clang-format on

namespace jax_ops {
namespace {

// Both arrays have three spatial axes. `padding` is empty, and of shape (0, low z, high z, ...).
pool::Problem parse(const Buffer& image, const Buffer& result, const Buffer& padding,
                    const PoolOptions& options) {
  const bool planar = options.planar;
  const Shape in = shape_of(image, 5), out = shape_of(result, 5), edges = shape_of(padding, 7);
  const int64_t channels = in[planar ? 1 : 4];
  require(in[0] == out[0] && channels == out[planar ? 1 : 4], "the result has the wrong shape");
  require(planar || channels <= INT_MAX, "there are too many channels");
  WindowAxis given[] = {options.z, options.y, options.x};
  for (int a = 0; a < 3; ++a) {
    given[a].low = edges[1 + 2 * a];
    given[a].high = edges[2 + 2 * a];
  }
  const Window w = parse_window(&in[1 + planar], given[0], given[1], given[2]);

  const auto axis = [&](int a) {
    const auto [size, stride, dilation, low, high] = given[a];
    const int input = w.input[a];
    const int64_t output = out[1 + planar + a];
    const bool overhangs = output - 1 == w.output[a] && (output - 1) * stride < low + input;
    require(output == w.output[a] || overhangs, "the result has the wrong shape");
    const bool all = options.count_include_pad;
    return pool::Axis{input,          static_cast<int>(output),  size, stride, dilation, low,
                      all ? -low : 0, all ? input + high : input};
  };
  return {axis(0), axis(1), axis(2), planar ? in[0] * channels : in[0],
          planar ? 1 : static_cast<int>(channels)};
}

// Calls run(from, to) with the data of a pass that sums, unless it has nothing to write.
template <typename Run>
void with_sum_types(const Buffer& source, const Buffer& target, Run run) {
  if (target.element_count() == 0) return;
#define TRY_TYPES(From, To)                                                                 \
  if (source.element_type() == kDataType<From> && target.element_type() == kDataType<To>) { \
    return run(static_cast<const From*>(source.untyped_data()),                             \
               static_cast<To*>(target.untyped_data()));                                    \
  }
  JAX_OPS_EACH_POOL_SUM(TRY_TYPES)
#undef TRY_TYPES
  require(false, "unsupported dtypes");
}

// Calls run(data) with the winners of `result`, or with null if the buffer is empty.
template <typename Run>
void with_winners(const pool::Problem& p, const Buffer& winners, const Buffer& result, Run run) {
  dispatch<uint8_t, int32_t>(winners, [&](auto zero) {
    using Winner = decltype(zero);
    require(p.z.size * p.y.size * p.x.size - 1 <= std::numeric_limits<Winner>::max(),
            "the winners' dtype is too small");
    run(optional<Winner>("winners", winners, shape_of(result, 5)));
  });
}

void maximum(cudaStream_t stream, Buffer padding, Buffer image, Output result, Output winners,
             PoolOptions options) {
  if (result->element_count() == 0) return;
  const pool::Problem problem = parse(image, *result, padding, options);
  dispatch_float(image, [&](auto zero) {
    using T = decltype(zero);
    with_winners(problem, *winners, *result, [&](auto* taps) {
      pool::maximum(problem, static_cast<const T*>(image.untyped_data()),
                    array<T>("result", *result, shape_of(*result, 5)), taps, stream);
    });
  });
}

void maximum_backward(cudaStream_t stream, Buffer padding, Buffer cotangent, Buffer winners,
                      Output gradient, PoolOptions options) {
  with_sum_types(cotangent, *gradient, [&](auto* from, auto* to) {
    const pool::Problem problem = parse(*gradient, cotangent, padding, options);
    with_winners(problem, winners, cotangent, [&](const auto* taps) {
      require(taps, "the winners are missing");
      pool::maximum_backward(problem, from, taps, to, stream);
    });
  });
}

void average(cudaStream_t stream, Buffer padding, Buffer image, Output result,
             PoolOptions options) {
  with_sum_types(image, *result, [&](auto* from, auto* to) {
    pool::average(parse(image, *result, padding, options), false, from, to, stream);
  });
}

void average_backward(cudaStream_t stream, Buffer padding, Buffer cotangent, Output gradient,
                      PoolOptions options) {
  with_sum_types(cotangent, *gradient, [&](auto* from, auto* to) {
    pool::average(parse(*gradient, cotangent, padding, options), true, from, to, stream);
  });
}

}  // namespace

// clang-format off
JAX_OPS_HANDLER(max_pool_forward, maximum,
    .Arg<Buffer>().Arg<Buffer>().Ret<Buffer>().Ret<Buffer>().Attrs<PoolOptions>())

JAX_OPS_HANDLER(max_pool_backward, maximum_backward,
    .Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>().Attrs<PoolOptions>())

JAX_OPS_HANDLER(avg_pool_forward, average,
    .Arg<Buffer>().Arg<Buffer>().Ret<Buffer>().Attrs<PoolOptions>())

JAX_OPS_HANDLER(avg_pool_backward, average_backward,
    .Arg<Buffer>().Arg<Buffer>().Ret<Buffer>().Attrs<PoolOptions>())
// clang-format on

}  // namespace jax_ops
