cmake_minimum_required(VERSION 3.26)
project(jax_ops LANGUAGES NONE)

set(JAX_OPS_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO (when nvcc is found)")

if(JAX_OPS_CUDA)
  find_program(JAX_OPS_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
               PATH_SUFFIXES bin)
  if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    if(JAX_OPS_NVCC)
      set(CMAKE_CUDA_COMPILER "${JAX_OPS_NVCC}")
    elseif(JAX_OPS_CUDA STREQUAL "AUTO")
      set(JAX_OPS_CUDA OFF)
    else()
      message(FATAL_ERROR "JAX_OPS_CUDA is ON, but nvcc was not found: put it on PATH")
    endif()
  endif()
endif()

if(NOT JAX_OPS_CUDA)
  message(STATUS "jax_ops: building without CUDA kernels; every op will use its jnp lowering")
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)  # Newer cards compile the PTX of the last entry.
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CXX CUDA)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS ffi/*.cc ffi/*.cu)
nanobind_add_module(_ffi STABLE_ABI NOMINSIZE ${sources})
target_include_directories(_ffi PRIVATE ffi jax_ops/include)
target_include_directories(_ffi SYSTEM PRIVATE "${JAXLIB_DIR}/include"
                           ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(_ffi PRIVATE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall>
  $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
string(REPLACE ";" " " architectures "${CMAKE_CUDA_ARCHITECTURES}")
set_source_files_properties(ffi/module.cc PROPERTIES
  COMPILE_DEFINITIONS "JAX_OPS_ARCHITECTURES=\"${architectures}\"")
install(TARGETS _ffi LIBRARY DESTINATION jax_ops)
