# Compiles the CUDA kernels for the CPU and tests them under sanitizers. See runner.h.
set(sanitizers -fsanitize=address,alignment -fno-sanitize-recover=all)

file(GLOB_RECURSE kernels CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/ops/cuda.cu"
     "${PROJECT_SOURCE_DIR}/ops/portable.cpp")
nopad_sources_as(cpp kernels_as_cpp ${kernels})
nopad_add_kernels(nopad_host_kernels kCuda SOURCES ${kernels_as_cpp} cub_stub.cpp
  FLAGS -O1 -g1 ${sanitizers} -Wno-unknown-pragmas
        -include "${CMAKE_CURRENT_SOURCE_DIR}/cuda_keywords.h")
# nvcc supports only C++20. Using it here catches C++23 in kernels on machines without nvcc.
set_target_properties(nopad_host_kernels PROPERTIES CXX_STANDARD 20)

# runner.cpp switches stacks, so it must be compiled without the sanitizers. They would slow tensor_core.cpp.
add_library(nopad_cuda_on_host SHARED runner.cpp tensor_core.cpp)
target_compile_options(nopad_cuda_on_host PRIVATE -U_FORTIFY_SOURCE -fcf-protection=none)
target_link_libraries(nopad_cuda_on_host PRIVATE nopad_host_kernels nopad::nopad)
target_link_options(nopad_cuda_on_host PUBLIC ${sanitizers})

nopad_add_test(cuda_on_host_test SOURCES executor_test.cpp kernels_test.cpp runner_test.cpp
               sliding_window_test.cpp ../support/random_graph.cpp FIRST nopad_cuda_on_host)
target_include_directories(cuda_on_host_test SYSTEM PRIVATE "${NLOHMANN_JSON_INCLUDE_DIR}")
set_source_files_properties(runner_test.cpp PROPERTIES COMPILE_OPTIONS "${sanitizers}")

# ASan fills new memory with garbage, as on a GPU. All CUDA threads run on the calling thread.
set(options ASAN_OPTIONS=detect_leaks=0:max_malloc_fill_size=100000000 OMP_NUM_THREADS=1)
set_tests_properties(cuda_on_host_test PROPERTIES ENVIRONMENT "${options}")

# Runs the operators' Python tests on the CUDA kernels. Tests of the CPU thread count are skipped,
# because the runner is single-threaded.
if(NOPAD_PYTHON)
  add_test(NAME cuda_on_host_pytest WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
           COMMAND env ${options} LD_PRELOAD=${NOPAD_ASAN_LIBRARY}:$<TARGET_FILE:nopad_cuda_on_host>
                   "${Python_EXECUTABLE}" -m pytest -q -m "kernels and not cpu_only"
                   -k "not invariant_to_thread_count" --examples 10 tests/ops)
endif()
