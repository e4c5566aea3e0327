// The Python module: the table of handlers and the facts of the build.

#include <cuda_runtime_api.h>
#include <nanobind/nanobind.h>

#include "jax_ops/registry.h"

namespace nb = nanobind;

NB_MODULE(_ffi, module) {
  module.def("handlers", [] {
    nb::dict table;
    for (const auto& [name, handler] : jax_ops::handlers()) {
      table[name.c_str()] = nb::capsule(reinterpret_cast<void*>(handler));
    }
    return table;
  });
  module.def("driver_version", [] {
    int version = 0;  // Stays 0 without a driver.
    cudaDriverGetVersion(&version);
    return version;
  });
  module.attr("runtime_version") = CUDART_VERSION;
  module.attr("ffi_version") = nb::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.attr("architectures") = JAX_OPS_ARCHITECTURES;
  module.attr("left_out") = JAX_OPS_LEFT_OUT;
}
