# Each folder here is a target of its name, which builds alone. `kernels` is given those that the
# module links, and `left_out` the others.
file(GLOB sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" */*.cc */*.cu)
list(TRANSFORM sources REPLACE "/.*" "" OUTPUT_VARIABLE folders)
list(REMOVE_DUPLICATES folders)

foreach(folder IN LISTS folders)
  set(own ${sources})
  list(FILTER own INCLUDE REGEX "^${folder}/")
  add_library(${folder} OBJECT EXCLUDE_FROM_ALL ${own})
  target_include_directories(${folder} PRIVATE .)
  target_link_libraries(${folder} PRIVATE settings)
endforeach()

set(ops ${folders})
list(REMOVE_ITEM ops common)
string(REGEX MATCHALL "[^ ,;]+" chosen "${JAX_OPS_OPS}")
foreach(op IN LISTS chosen)
  if(NOT op IN_LIST ops)
    list(JOIN ops " " known)
    message(FATAL_ERROR "JAX_OPS_OPS names ${op}, but the kernels' folders are: ${known}")
  endif()
endforeach()

set(left_out "")
if(chosen)
  set(left_out ${ops})
  list(REMOVE_ITEM left_out ${chosen})
endif()
list(REMOVE_ITEM folders ${left_out})

# These kernels use instructions that Hopper alone has, so only a build for it links them.
set_target_properties(normed_conv PROPERTIES CUDA_ARCHITECTURES 90a-real)
if(NOT CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)90a?(-real)?(;|$)")
  list(REMOVE_ITEM folders normed_conv)
endif()
if(NOT "$ENV{JAX_OPS_RACECHECK}" STREQUAL "")  # See normed_conv/signals.cuh.
  target_compile_definitions(normed_conv PRIVATE JAX_OPS_RACECHECK)
endif()
set(kernels ${folders} PARENT_SCOPE)
set(left_out "${left_out}" PARENT_SCOPE)
