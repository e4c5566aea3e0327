// A CPU custom call that copies its operands to its results. XLA cannot see through it.

#include <cstring>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

static ffi::Error copy_operands(ffi::RemainingArgs operands, ffi::RemainingRets results) {
  for (size_t i = 0; i < operands.size(); ++i) {
    const ffi::AnyBuffer from = *operands.get<ffi::AnyBuffer>(i);
    if (from.size_bytes() == 0) continue;
    std::memcpy((*results.get<ffi::AnyBuffer>(i))->untyped_data(), from.untyped_data(),
                from.size_bytes());
  }
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(opaque, copy_operands,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets());
