# build_backend/hooks.py gives this file CMAKE_CUDA_COMPILER and JAX_OPS_ARCHITECTURES. For a build
# without kernels the list is empty, and JAX_OPS_REASON in the environment is a Python string.
cmake_minimum_required(VERSION 3.26)
project(jax_ops LANGUAGES NONE)

set(JAX_OPS_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF or AUTO. The backend reads it")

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
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CXX CUDA)
string(REPLACE ";" " " architectures "${CMAKE_CUDA_ARCHITECTURES}")
message(STATUS "jax_ops: building for ${architectures} with ${CMAKE_CUDA_COMPILER}")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS ffi/*.cc ffi/*.cu)
if(SKBUILD_SABI_VERSION)  # Free-threaded Python has none.
  set(stable_abi USE_SABI ${SKBUILD_SABI_VERSION})
endif()
python_add_library(_ffi MODULE ${stable_abi} WITH_SOABI ${sources})
target_include_directories(_ffi PRIVATE ffi jax_ops/include)
target_include_directories(_ffi SYSTEM PRIVATE "${JAXLIB_DIR}/include"
                           ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(_ffi PRIVATE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall>
  $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -Xfatbin=-compress-all>)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13)  # Early CUDA 12 drivers cannot unpack it.
  target_compile_options(_ffi PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--compress-mode=size>)
endif()
target_link_options(_ffi PRIVATE LINKER:--exclude-libs,ALL)
set_source_files_properties(ffi/module.cc PROPERTIES
  COMPILE_DEFINITIONS "JAX_OPS_ARCHITECTURES=\"${architectures}\"")
install(TARGETS _ffi LIBRARY DESTINATION jax_ops)
