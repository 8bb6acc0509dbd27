# Runs this directory's tests on a mock GPU, whose kernels run in the CUDA host runner.
add_library(nopad_mock_driver SHARED mock_driver.cpp)
# torch loads the driver as libcuda.so.1.
set_target_properties(nopad_mock_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
file(GENERATE OUTPUT "${PROJECT_BINARY_DIR}/on-mock-gpu" CONTENT "#!/bin/sh
export ASAN_OPTIONS=detect_leaks=0 OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES=
export PYTHONPATH='${PROJECT_SOURCE_DIR}/tests/support:${PROJECT_SOURCE_DIR}/benchmarks' PYTHONSAFEPATH=1
LD_PRELOAD='${NOPAD_ASAN_LIBRARY}:$<TARGET_FILE:nopad_cuda_on_host>:$<TARGET_FILE:nopad_mock_driver>' \\
  exec '${Python_EXECUTABLE}' \"$@\"
" FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
add_test(NAME mock_gpu_pytest WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
         COMMAND "${PROJECT_BINARY_DIR}/on-mock-gpu" -m pytest -q -p mock_gpu --device cuda:0 -m gpu tests/gpu)
