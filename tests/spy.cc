// Stands between XLA and the real handlers. It poisons their results, moves their buffers off
// 16-byte boundaries, and counts graph captures.

#include <dlfcn.h>

#include <atomic>
#include <utility>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace {

constexpr int kSlots = 32;
XLA_FFI_Handler* handlers[kSlots];
int own_operands[kSlots];  // So many leading operands are the op's own tables, and stay aligned.
std::atomic<int> captured, moved;
std::atomic<bool> poisoning{true};
std::atomic<unsigned> misaligning;  // One bit for each buffer that is neither empty nor scratch.

template <typename... Args>
void driver(const char* name, Args... args) {
  static void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (reinterpret_cast<int (*)(Args...)>(dlsym(library, name))(args...) != 0) std::abort();
}

size_t bytes_of(XLA_FFI_Buffer* buffer) { return xla::ffi::AnyBuffer(buffer).size_bytes(); }

// While it lives, a buffer lies a few elements into an allocation, as a slice does.
class Slice {
 public:
  Slice(XLA_FFI_Buffer* buffer, bool result, int elements, void* stream)
      : buffer_(buffer), home_(buffer->data), result_(result), stream_(stream) {
    const size_t offset = elements * bytes_of(buffer) / xla::ffi::AnyBuffer(buffer).element_count();
    driver("cuMemAlloc_v2", &allocation_, offset + bytes_of(buffer));
    buffer->data = allocation_ + offset;
    // XLA's constants are part of a module. initcheck does not track those, and takes a copy of one
    // for unwritten unless something else has written its place.
    if (!result) driver("cuMemsetD8Async", buffer->data, uint8_t{0xff}, bytes_of(buffer), stream);
    if (!result || poisoning) copy(buffer->data, home_);
    ++moved;
  }

  ~Slice() {
    if (result_) copy(home_, buffer_->data);
    buffer_->data = home_;
    driver("cuStreamSynchronize", stream_);
    driver("cuMemFree_v2", allocation_);
  }

 private:
  void copy(void* to, void* from) {
    driver("cuMemcpyDtoDAsync_v2", to, from, bytes_of(buffer_), stream_);
  }

  XLA_FFI_Buffer* buffer_;
  void* home_;
  bool result_;
  void* stream_;
  char* allocation_;
};

XLA_FFI_Error* watch(int slot, XLA_FFI_CallFrame* frame) {
  XLA_FFI_Stream_Get_Args query{XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame->ctx, nullptr};
  frame->api->XLA_FFI_Stream_Get(&query);
  int capturing = 0;
  driver("cuStreamIsCapturing", query.stream, &capturing);
  captured += capturing;

  std::vector<std::unique_ptr<Slice>> slices;
  const int operands = frame->args.size;
  const void* overwritten = static_cast<XLA_FFI_Buffer*>(frame->args.args[0])->data;
  for (int i = own_operands[slot], bit = 0; i < operands + frame->rets.size; ++i) {
    const bool result = i >= operands;
    auto* buffer =
        static_cast<XLA_FFI_Buffer*>(result ? frame->rets.rets[i - operands] : frame->args.args[i]);
    if (bytes_of(buffer) == 0) continue;
    // All ones are NaN in every floating type. A result may take the first operand's place.
    if (result && poisoning && buffer->data != overwritten) {
      driver("cuMemsetD8Async", buffer->data, uint8_t{0xff}, bytes_of(buffer), query.stream);
    }
    if (buffer->dtype != XLA_FFI_DataType_U8 && misaligning >> bit++ & 1) {
      slices.push_back(
          std::make_unique<Slice>(buffer, result, 1 + (bit + moved) % 3, query.stream));
    }
  }
  return handlers[slot](frame);
}

template <int kSlot>
XLA_FFI_Error* spy(XLA_FFI_CallFrame* frame) {
  const auto* extension = frame->extension_start;
  if (extension && extension->type == XLA_FFI_Extension_Metadata) return handlers[kSlot](frame);
  return watch(kSlot, frame);
}

template <int... kSlot>
XLA_FFI_Handler* spy_in(int slot, std::integer_sequence<int, kSlot...>) {
  XLA_FFI_Handler* spies[] = {spy<kSlot>...};
  return spies[slot];
}

}  // namespace

extern "C" XLA_FFI_Handler* wrap(int slot, XLA_FFI_Handler* handler, int tables) {
  handlers[slot] = handler, own_operands[slot] = tables;
  return spy_in(slot, std::make_integer_sequence<int, kSlots>());
}

extern "C" int captures() { return captured; }
extern "C" int moves() { return moved; }
extern "C" void poison(bool on) { poisoning = on; }
extern "C" void misalign(unsigned buffers) { misaligning = buffers; }
