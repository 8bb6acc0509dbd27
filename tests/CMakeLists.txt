find_package(GTest REQUIRED)

function(nopad_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "FIRST" "SOURCES")
  add_executable(${name} ${arg_SOURCES})
  target_compile_options(${name} PRIVATE -O0)
  target_link_libraries(${name} PRIVATE ${arg_FIRST} nopad::nopad GTest::gmock_main)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

nopad_add_test(cpp_test SOURCES nested/containers_test.cpp ops/conv_precision_test.cpp
                                ops/cpu_quota_test.cpp ops/operators_test.cpp ops/task_graph_test.cpp
                                ops/vector_kernels_test.cpp detection/detector_test.cpp
                                detection/random_graph_test.cpp support/random_graph.cpp)
if(TARGET nopad_avx512)
  target_sources(cpp_test PRIVATE ops/amx_test.cpp support/amx_emulator.cpp)
endif()
set_target_properties(cpp_test PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 20)
target_include_directories(cpp_test SYSTEM PRIVATE "${NLOHMANN_JSON_INCLUDE_DIR}")
target_compile_definitions(cpp_test PRIVATE NOPAD_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")

# Without libFuzzer it is only compiled, so that it stays in step with the library.
add_library(model_file_fuzzer_source OBJECT fuzz/model_file_fuzzer.cpp)
target_link_libraries(model_file_fuzzer_source PUBLIC nopad::nopad)
if(NOPAD_SANITIZE MATCHES "fuzzer")
  add_executable(model_file_fuzzer)
  target_link_libraries(model_file_fuzzer PRIVATE model_file_fuzzer_source)
  target_link_options(model_file_fuzzer PRIVATE -fsanitize=fuzzer)
endif()
if(NOPAD_SANITIZE OR CMAKE_CROSSCOMPILING)
  return()
endif()

if(TARGET nopad_avx2 AND TARGET nopad_avx512)
  add_test(NAME kernel_symbols
           COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/ops/check_kernel_symbols.sh"
                   $<TARGET_OBJECTS:nopad_avx2> $<TARGET_OBJECTS:nopad_avx512>
           COMMAND_EXPAND_LISTS)
endif()

execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -print-file-name=libasan.so
                OUTPUT_VARIABLE NOPAD_ASAN_LIBRARY OUTPUT_STRIP_TRAILING_WHITESPACE)
add_subdirectory(cuda_on_host)
if(NOPAD_PYTHON AND TARGET torch::c10_cuda)
  add_subdirectory(gpu)
endif()
