# Imported targets for libtorch, defined from its directories. TorchConfig.cmake fails when torch is
# a CUDA build and no toolkit is installed, and supplies neither OpenMP nor torch_python.

if(NOT EXISTS "${TORCH_ROOT}/include/ATen")
  message(FATAL_ERROR "libtorch not found: install torch, or pass -DTORCH_ROOT=<torch directory>")
endif()
file(READ "${TORCH_ROOT}/include/torch/headeronly/version.h" NOPAD_TORCH_VERSION)
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" NOPAD_TORCH_VERSION "${NOPAD_TORCH_VERSION}")

function(nopad_import_torch_library name)
  set(file "${TORCH_ROOT}/lib/lib${name}${CMAKE_SHARED_LIBRARY_SUFFIX}")
  if(EXISTS "${file}" AND NOT TARGET torch::${name})
    add_library(torch::${name} SHARED IMPORTED)
    set_target_properties(torch::${name} PROPERTIES
      IMPORTED_LOCATION "${file}"
      INTERFACE_INCLUDE_DIRECTORIES "${TORCH_ROOT}/include;${TORCH_ROOT}/include/torch/csrc/api/include"
      INTERFACE_LINK_LIBRARIES "${ARGN}")
  endif()
endfunction()

nopad_import_torch_library(c10)
nopad_import_torch_library(c10_cuda torch::c10)
nopad_import_torch_library(torch_cpu torch::c10)
nopad_import_torch_library(torch_cuda torch::torch_cpu)
nopad_import_torch_library(torch_python torch::torch_cpu)
