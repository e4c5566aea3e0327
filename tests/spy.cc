// Stands between XLA and the real handlers. It poisons their results, and counts graph captures.

#include <dlfcn.h>

#include <atomic>
#include <utility>

#include "xla/ffi/api/ffi.h"

namespace {

constexpr int kSlots = 32;
XLA_FFI_Handler* handlers[kSlots];
std::atomic<int> captured;

template <typename... Args>
void driver(const char* name, Args... args) {
  static void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (reinterpret_cast<int (*)(Args...)>(dlsym(library, name))(args...) != 0) std::abort();
}

void poison(XLA_FFI_CallFrame* frame) {
  XLA_FFI_Stream_Get_Args query{XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame->ctx, nullptr};
  frame->api->XLA_FFI_Stream_Get(&query);
  int capturing = 0;
  driver("cuStreamIsCapturing", query.stream, &capturing);
  captured += capturing;
  for (int i = 0; i < frame->rets.size; ++i) {
    const xla::ffi::AnyBuffer result(static_cast<XLA_FFI_Buffer*>(frame->rets.rets[i]));
    if (result.size_bytes() == 0) continue;
    // All ones are NaN in every floating type.
    driver("cuMemsetD8Async", result.untyped_data(), uint8_t{0xff}, result.size_bytes(),
           query.stream);
  }
}

template <int kSlot>
XLA_FFI_Error* spy(XLA_FFI_CallFrame* frame) {
  const auto* extension = frame->extension_start;
  if (!extension || extension->type != XLA_FFI_Extension_Metadata) poison(frame);
  return handlers[kSlot](frame);
}

template <int... kSlot>
XLA_FFI_Handler* spy_in(int slot, std::integer_sequence<int, kSlot...>) {
  XLA_FFI_Handler* spies[] = {spy<kSlot>...};
  return spies[slot];
}

}  // namespace

extern "C" XLA_FFI_Handler* wrap(int slot, XLA_FFI_Handler* handler) {
  handlers[slot] = handler;
  return spy_in(slot, std::make_integer_sequence<int, kSlots>());
}

extern "C" int captures() { return captured; }
