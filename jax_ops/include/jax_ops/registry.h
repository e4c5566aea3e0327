// The handlers that JAX_OPS_HANDLER has defined in this library, so that no list is kept by hand.
#pragma once

#include <map>
#include <string>

#include "xla/ffi/api/c_api.h"

namespace jax_ops {

// It is complete once the library is loaded. Were it visible, the loader would give all the
// libraries of a process one table.
[[gnu::visibility("hidden")]] inline std::map<std::string, XLA_FFI_Handler*>& handlers() {
  static std::map<std::string, XLA_FFI_Handler*> by_name;
  return by_name;
}

}  // namespace jax_ops
