# Builds kernel sources once for each backend. See ops/runtime/kernel.h.

include("${CMAKE_CURRENT_LIST_DIR}/Nvcc.cmake")
nopad_find_cuda_compilers("${TORCH_ROOT}" nopad_nvcc nopad_host_compiler)
if(nopad_nvcc)
  if("$ENV{CUDACXX}" STREQUAL "")
    set(CMAKE_CUDA_COMPILER "${nopad_nvcc}")
  endif()
  set(CMAKE_CUDA_HOST_COMPILER "${nopad_host_compiler}")
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # Without a local GPU, the target is sm_75, whose PTX the driver compiles for any newer GPU.
    # Only the source that uses tensor cores is also built for sm_80.
    execute_process(COMMAND nvidia-smi -L RESULT_VARIABLE no_gpu OUTPUT_QUIET ERROR_QUIET)
    if(no_gpu)
      set(CMAKE_CUDA_ARCHITECTURES 75)
      set(NOPAD_TENSOR_CORE_FLAGS "-gencode=arch=compute_80,code=[sm_80,compute_80]")
    else()
      set(CMAKE_CUDA_ARCHITECTURES native)
    endif()
  endif()
  enable_language(CUDA)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_STANDARD_REQUIRED ON)
  # The implicit directories would make the linker take the older libstdc++ of nvcc's host compiler.
  set(CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES "")
  find_package(CUDAToolkit REQUIRED)
  set(NOPAD_HAS_NVCC ON)
endif()

# Compiles sources as another language: `result` lists generated *.`extension` files that include them.
function(nopad_sources_as extension result)
  set(wrappers)
  foreach(source ${ARGN})
    file(RELATIVE_PATH name "${PROJECT_SOURCE_DIR}" "${source}")
    set(wrapper "${PROJECT_BINARY_DIR}/wrappers/${name}.${extension}")
    file(CONFIGURE OUTPUT "${wrapper}" CONTENT "#include \"${source}\"  // NOLINT\n")
    list(APPEND wrappers "${wrapper}")
  endforeach()
  set(${result} ${wrappers} PARENT_SCOPE)
endfunction()

function(nopad_add_kernels target backend)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "SOURCES;FLAGS")
  add_library(${target} OBJECT ${arg_SOURCES})
  target_link_libraries(${target} PRIVATE nopad_settings)
  target_compile_definitions(${target} PRIVATE NOPAD_BACKEND=${backend})
  target_compile_options(${target} PRIVATE
    $<$<COMPILE_LANGUAGE:CXX>:-O3 -fno-math-errno -fno-trapping-math>
    $<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda --expt-relaxed-constexpr --fmad=false -Xptxas=-warn-spills>
    ${arg_FLAGS})
  if(backend STREQUAL kCuda)
    target_compile_definitions(${target} PRIVATE NOPAD_CUDA_KERNEL)
  endif()
endfunction()
