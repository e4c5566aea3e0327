// What every XLA handler needs: checked views of its buffers, dtype dispatch and error reports.
#pragma once

#include <algorithm>
#include <climits>
#include <vector>

#include "jax_ops/errors.h"
#include "jax_ops/floats.h"
#include "jax_ops/numbers.h"
#include "jax_ops/registry.h"
#include "xla/ffi/api/ffi.h"

// Defines the handler `name`, which calls `function(stream, ...)` with the buffers and attributes
// that `binding` lists, and reports what it throws. The function may only enqueue work on the
// stream, with no allocation and no wait, since XLA records handlers into CUDA graphs.
#define JAX_OPS_HANDLER(name, function, binding)                                                   \
  XLA_FFI_Error* name(XLA_FFI_CallFrame* frame) {                                                  \
    static auto* handler = ::xla::ffi::Ffi::Bind()                                                 \
                               .Ctx<::xla::ffi::PlatformStream<cudaStream_t>>() binding            \
                               .To(                                                                \
                                   [](auto... args) {                                              \
                                     return ::jax_ops::guarded(#name, [&] { function(args...); }); \
                                   },                                                              \
                                   {::xla::ffi::Traits::kCmdBufferCompatible})                     \
                               .release();                                                         \
    return handler->Call(frame);                                                                   \
  }                                                                                                \
  [[maybe_unused]] static const bool name##_is_listed =                                            \
      ::jax_ops::handlers().emplace(#name, name).second;

namespace jax_ops {

namespace ffi = xla::ffi;

using Buffer = ffi::AnyBuffer;
using Output = ffi::Result<ffi::AnyBuffer>;
using Shape = std::vector<int64_t>;

template <typename Body>
ffi::Error guarded(const std::string& name, Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(name + ": " + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(name + ": " + error.what());
  }
}

template <typename T>
constexpr ffi::DataType kDataType = ffi::DataType::INVALID;
template <>
inline constexpr ffi::DataType kDataType<float> = ffi::F32;
template <>
inline constexpr ffi::DataType kDataType<double> = ffi::F64;
template <>
inline constexpr ffi::DataType kDataType<__half> = ffi::F16;
template <>
inline constexpr ffi::DataType kDataType<__nv_bfloat16> = ffi::BF16;
template <>
inline constexpr ffi::DataType kDataType<int32_t> = ffi::S32;
template <>
inline constexpr ffi::DataType kDataType<uint8_t> = ffi::U8;

// Calls body(T{}) for the one of `Types` that the buffer holds.
template <typename... Types, typename Body>
void dispatch(const Buffer& buffer, Body body) {
  const bool found = ((buffer.element_type() == kDataType<Types> && (body(Types{}), true)) || ...);
  require(found, "unsupported dtype");
}

template <typename Body>
void dispatch_float(const Buffer& buffer, Body body) {
  dispatch<float, double, __half, __nv_bfloat16>(buffer, body);
}

inline Shape shape_of(const Buffer& buffer, size_t rank) {
  require(buffer.dimensions().size() == rank, "a buffer has the wrong rank");
  return Shape(buffer.dimensions().begin(), buffer.dimensions().end());
}

// The data of a buffer of the given shape. It may be a slice: see `aligned_to`.
template <typename T>
T* array(const char* name, const Buffer& buffer, const Shape& shape) {
  const auto found = buffer.dimensions();
  if (buffer.element_type() != kDataType<T> ||
      !std::equal(shape.begin(), shape.end(), found.begin(), found.end())) {
    throw std::invalid_argument(std::string(name) + " has the wrong dtype or shape");
  }
  return static_cast<T*>(buffer.untyped_data());
}

// The same, or null for an empty buffer, which stands for an array that is not given or wanted.
template <typename T>
T* optional(const char* name, const Buffer& buffer, const Shape& shape) {
  return buffer.element_count() ? array<T>(name, buffer, shape) : nullptr;
}

// A view of a buffer of shape (vmap_size or 1, *shape).
template <typename T>
Mapped<T> mapped(const char* name, const Buffer& buffer, int64_t vmap_size, const Shape& shape) {
  const auto found = buffer.dimensions();
  if (buffer.element_type() != kDataType<std::remove_const_t<T>> ||
      found.size() != shape.size() + 1 || (found[0] != vmap_size && found[0] != 1) ||
      !std::equal(shape.begin(), shape.end(), found.begin() + 1)) {
    throw std::invalid_argument(std::string(name) + " has the wrong dtype or shape");
  }
  const int64_t stride = found[0] > 1 ? buffer.element_count() / found[0] : 0;
  return {static_cast<T*>(buffer.untyped_data()), stride};
}

// Scratch space, which is a result of bytes that nothing reads, as `count` values of T.
template <typename T>
T* scratch(const Buffer& buffer, int64_t count) {
  require(buffer.size_bytes() >= count * sizeof(T), "the scratch buffer is too small");
  require(count == 0 || aligned_to(16, buffer.untyped_data()), "the scratch buffer is not aligned");
  return static_cast<T*>(buffer.untyped_data());
}

}  // namespace jax_ops
