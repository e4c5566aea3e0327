cmake_minimum_required(VERSION 3.26)
if(NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75)  # A T4's machine code, and PTX that every later card compiles.
endif()
project(snake LANGUAGES CXX CUDA)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import jax, jax_ops.extend as e; print(jax.ffi.include_dir(), e.include_dir(), sep=';')"
  OUTPUT_VARIABLE headers OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_library(snake SHARED ffi/handlers.cc ffi/snake.cu)
target_compile_features(snake PRIVATE cxx_std_17 cuda_std_17)
target_include_directories(snake SYSTEM PRIVATE ${headers} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
install(TARGETS snake LIBRARY DESTINATION snake)
