find_package(OpenMP REQUIRED COMPONENTS CXX)

file(GLOB_RECURSE operators CONFIGURE_DEPENDS operator.cpp)
file(GLOB_RECURSE cpu_kernels CONFIGURE_DEPENDS cpu.cpp)
file(GLOB_RECURSE cuda_kernels CONFIGURE_DEPENDS cuda.cu)
file(GLOB_RECURSE portable_kernels CONFIGURE_DEPENDS portable.cpp)  # Built for both CPU and CUDA.
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS *.cpp)
list(FILTER host_sources EXCLUDE REGEX "/(operator|cpu|portable|runtime/device)\\.cpp$")

nopad_add_layer(nopad_ops ${operators} ${host_sources})
# Pass the OpenMP flag but link no runtime: nopad must share the OpenMP runtime that torch loads.
target_compile_options(nopad_ops PRIVATE ${OpenMP_CXX_FLAGS})
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  target_link_libraries(nopad PRIVATE OpenMP::OpenMP_CXX)
endif()

target_sources(nopad PRIVATE runtime/device.cpp)

function(nopad_add_cpu_kernels target backend)
  nopad_add_kernels(${target} ${backend} SOURCES ${cpu_kernels} ${portable_kernels} FLAGS ${ARGN})
  target_link_libraries(nopad PRIVATE ${target})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(instruction_sets ${NOPAD_INSTRUCTION_SETS})
else()
  set(instruction_sets DEFAULT)
endif()
set(avx2 -mavx2 -mfma -mf16c)
foreach(name ${instruction_sets})
  if(name STREQUAL "DEFAULT" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
    # The sdot instruction needs -march=armv8.2-a; +nolse omits atomics that Armv8.0 CPUs lack.
    # The other flags disable GCC passes that would spill the GEMM accumulators to the stack.
    nopad_add_cpu_kernels(nopad_baseline kBaseline -march=armv8.2-a+nolse -mtune=neoverse-n1
      -fno-schedule-insns -mno-early-ldp-fusion -mno-late-ldp-fusion -mearly-ra=none)
  elseif(name STREQUAL "DEFAULT")
    nopad_add_cpu_kernels(nopad_baseline kBaseline)
  elseif(name STREQUAL "AVX2")
    nopad_add_cpu_kernels(nopad_avx2 kAvx2 ${avx2})
  elseif(name STREQUAL "AVX512")
    nopad_add_cpu_kernels(nopad_avx512 kAvx512 ${avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  else()
    message(FATAL_ERROR "NOPAD_INSTRUCTION_SETS entries must be DEFAULT, AVX2 or AVX512, got ${name}")
  endif()
endforeach()

if(NOPAD_HAS_NVCC)
  nopad_sources_as(cu portable_as_cuda ${portable_kernels})
  nopad_add_kernels(nopad_cuda kCuda SOURCES ${cuda_kernels} ${portable_as_cuda} runtime/cub.cu)
  set_source_files_properties(layers/sliding_window/cuda.cu PROPERTIES
                              COMPILE_OPTIONS "${NOPAD_TENSOR_CORE_FLAGS}")
  # With a CPU-only torch, the CUDA kernels are compiled as a check but not linked.
  if(TARGET torch::c10_cuda)
    target_compile_definitions(nopad PRIVATE NOPAD_WITH_CUDA)
    target_link_libraries(nopad PRIVATE nopad_cuda torch::c10_cuda CUDA::cudart_static)
    # C++ programs that use a GPU link this target. It adds libtorch_cuda, which is slow to load and
    # needs --no-as-needed: it registers ATen's CUDA kernels, but no symbol refers to it.
    add_library(nopad_with_cuda INTERFACE)
    add_library(nopad::cuda ALIAS nopad_with_cuda)
    target_link_libraries(nopad_with_cuda INTERFACE nopad
      "-Wl,--push-state,--no-as-needed,$<TARGET_FILE:torch::torch_cuda>,--pop-state")
  endif()
endif()
