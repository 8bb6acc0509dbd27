cmake_minimum_required(VERSION 4.4)
project(nopad VERSION 0.1.0 LANGUAGES CXX)

set(NOPAD_CUDA AUTO CACHE STRING "Build the CUDA kernels: OFF, AUTO if a compatible nvcc is found, or ON to fail if not")
set(NOPAD_INSTRUCTION_SETS "DEFAULT;AVX2;AVX512" CACHE STRING
    "On x86, build the CPU's kernels for these, as torch.backends.cpu.get_cpu_capability() names them")
option(NOPAD_APP "Build nopad-detect if libvips, libyaml and CLI11 are found" ON)
option(NOPAD_PYTHON "Build the Python extension" OFF)
option(NOPAD_TESTS "Build the C++ tests, which need GoogleTest" OFF)
option(NOPAD_BENCHMARKS "Build the C and C++ programs of benchmarks/interfaces.py" OFF)
set(NOPAD_SANITIZE "" CACHE STRING "Sanitizers for all code, such as address,undefined")

# GCC is required, since torch's thread pool is GCC's OpenMP runtime.
if(CMAKE_CROSSCOMPILING)
  set(minimum_gcc 15)
else()
  set(minimum_gcc 16)
endif()
if(NOT NOPAD_SANITIZE AND (NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU"
                           OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS minimum_gcc))
  message(FATAL_ERROR "nopad needs GCC ${minimum_gcc} or newer, but ${CMAKE_CXX_COMPILER} is "
                      "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}. Set CXX to another "
                      "compiler, as in CXX=g++-${minimum_gcc}, and configure a new build directory.")
endif()

# The installed headers and the sources that nvcc compiles stay C++20.
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
# Only kernels gain from -O3, which nopad_add_kernels sets for them.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

find_program(NOPAD_CCACHE ccache)
if(NOPAD_CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${NOPAD_CCACHE}")
  set(CMAKE_CUDA_COMPILER_LAUNCHER "${NOPAD_CCACHE}")
endif()

# Messages name source files relative to the checkout, which also lets checkouts share a ccache.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=>)
# Without FMA contraction, sizes and geometry round identically on every CPU. Kernels use explicit FMAs.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off> $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-ffp-contract=off>)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  # Silences GCC's notes on the ABI change in GCC 10 for passing pairs of floats.
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wno-psabi>)
endif()

if(NOPAD_SANITIZE)
  add_compile_options(-fsanitize=${NOPAD_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${NOPAD_SANITIZE})
endif()

if(NOT TORCH_ROOT)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/cmake/which_torch.py"
                  OUTPUT_VARIABLE TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
include(cmake/Torch.cmake)
if(NOPAD_TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "nopad needs torch 2.11 or newer, but ${TORCH_ROOT} is ${NOPAD_TORCH_VERSION}")
endif()
include(cmake/Kernels.cmake)

# Symbolic links give the headers the paths that they have once installed: <nopad/ops/nms.h>.
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/include/nopad")
foreach(directory nested ops detection)
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/${directory}" "${PROJECT_BINARY_DIR}/include/nopad/${directory}"
       SYMBOLIC)
endforeach()

add_library(nopad_settings INTERFACE)
target_include_directories(nopad_settings INTERFACE "${PROJECT_BINARY_DIR}/include")
target_compile_options(nopad_settings INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra>)
target_link_libraries(nopad_settings INTERFACE torch::torch_cpu)

# One shared library serves Python and C++, so that each operator registers once.
add_library(nopad SHARED)
add_library(nopad::nopad ALIAS nopad)
target_compile_features(nopad INTERFACE cxx_std_20)
target_link_libraries(nopad PUBLIC $<BUILD_INTERFACE:nopad_settings> torch::torch_cpu)

# Parsing torch's headers is most of a file's build time, so each layer is a unity build.
function(nopad_add_layer target)
  add_library(${target} OBJECT ${ARGN})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 20)
  target_link_libraries(${target} PRIVATE nopad_settings)
  target_link_libraries(nopad PRIVATE ${target})
endfunction()

add_subdirectory(nested)
add_subdirectory(ops)
add_subdirectory(detection)

if(NOPAD_PYTHON)
  add_subdirectory(python)
endif()
include(cmake/Install.cmake)
if(NOPAD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(NOPAD_BENCHMARKS)
  add_subdirectory(benchmarks)
endif()

# CMake creates the target that compiles each installed header last, with the standard set here.
set(CMAKE_CXX_STANDARD 20)
