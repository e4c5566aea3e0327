# build_backend/hooks.py gives this file CMAKE_CUDA_COMPILER, JAX_OPS_ARCHITECTURES and JAX_OPS_OPS.
# For a build without kernels there are no architectures, and JAX_OPS_REASON in the environment is a
# Python string.
cmake_minimum_required(VERSION 3.26)
project(jax_ops LANGUAGES NONE)

set(JAX_OPS_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF or AUTO. The backend reads it")
set(JAX_OPS_OPS "" CACHE STRING "The folders of ffi/ to build, or nothing for all")

if(NOT DEFINED JAX_OPS_ARCHITECTURES)
  message(FATAL_ERROR "Build with pip, or set JAX_OPS_ARCHITECTURES to a list such as 80-real;90")
elseif(NOT JAX_OPS_ARCHITECTURES)
  message(STATUS "jax_ops: building without CUDA kernels: $ENV{JAX_OPS_REASON}")
  file(WRITE "${CMAKE_BINARY_DIR}/_unbuilt.py" "REASON = $ENV{JAX_OPS_REASON}\n")
  install(FILES "${CMAKE_BINARY_DIR}/_unbuilt.py" DESTINATION jax_ops)
  return()
endif()

set(CMAKE_CUDA_ARCHITECTURES ${JAX_OPS_ARCHITECTURES})
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CXX CUDA)
string(REPLACE ";" " " architectures "${CMAKE_CUDA_ARCHITECTURES}")
message(STATUS "jax_ops: building for ${architectures} with ${CMAKE_CUDA_COMPILER}")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE jax_ops/include)
# Only handlers see XLA. pip puts jaxlib in a new folder each time, which would rebuild the kernels.
target_include_directories(settings SYSTEM INTERFACE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES}
                           "$<$<COMPILE_LANGUAGE:CXX>:${JAXLIB_DIR}/include>")
target_compile_options(settings INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall>
  $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -Xfatbin=-compress-all>)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13)  # Early CUDA 12 drivers cannot unpack it.
  target_compile_options(settings INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:--compress-mode=size>)
endif()
add_subdirectory(ffi)

# nanobind takes the stable ABI where it can: from Python 3.12, unless that is free-threaded.
nanobind_add_module(_ffi STABLE_ABI FREE_THREADED ffi/module.cc)
target_link_libraries(_ffi PRIVATE settings ${kernels})
target_link_options(_ffi PRIVATE LINKER:--exclude-libs,ALL)
list(JOIN left_out " " left_out)
target_compile_definitions(_ffi PRIVATE
  "JAX_OPS_ARCHITECTURES=\"${architectures}\"" "JAX_OPS_LEFT_OUT=\"${left_out}\"")
install(TARGETS _ffi LIBRARY DESTINATION jax_ops)
