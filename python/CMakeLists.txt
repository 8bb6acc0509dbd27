find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

# pybind11 comes from torch's headers, because two versions cannot share one process.
Python_add_library(_C MODULE WITH_SOABI bindings.cpp file_bindings.cpp graph_bindings.cpp
                   stage_bindings.cpp)
target_include_directories(_C SYSTEM PRIVATE "${NLOHMANN_JSON_INCLUDE_DIR}")
target_link_libraries(_C PRIVATE nopad_app torch::torch_python)
target_compile_options(_C PRIVATE -O1)
set_target_properties(_C PROPERTIES CXX_VISIBILITY_PRESET hidden UNITY_BUILD ON)

file(STRINGS "${TORCH_ROOT}/version.py" torch_version REGEX "^__version__")
string(REPLACE "__version__" "TORCH_VERSION" torch_version "${torch_version}")
file(CONFIGURE OUTPUT _build.py CONTENT "${torch_version}\n")

# In a wheel, the torch package is installed next to this one.
set_target_properties(_C nopad PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/../torch/lib")
set(wheel_only COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS _C nopad LIBRARY DESTINATION nopad ${wheel_only})
install(FILES ../detection/models/nopad-person.safetensors "${CMAKE_CURRENT_BINARY_DIR}/_build.py"
        DESTINATION nopad ${wheel_only})
if(TARGET nopad-detect AND SKBUILD)
  # The RPATH leads from the scripts directory to the packages directory in each of pip's install
  # schemes, including Debian's, Fedora's and --target. It also has the directory of torch, unless
  # that belongs to an isolated build environment.
  set(python "python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}")
  set(rpath)
  foreach(site lib/${python}/site-packages lib/${python}/dist-packages lib/python3/dist-packages
               lib64/${python}/site-packages .)
    list(APPEND rpath "$ORIGIN/../${site}/nopad" "$ORIGIN/../${site}/torch/lib")
  endforeach()
  execute_process(COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/cmake/which_torch.py" --target
                  OUTPUT_VARIABLE installed_torch OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(installed_torch STREQUAL TORCH_ROOT)
    list(APPEND rpath "${TORCH_ROOT}/lib")
  endif()
  set_target_properties(nopad-detect PROPERTIES INSTALL_RPATH "${rpath}")
  install(TARGETS nopad-detect RUNTIME DESTINATION "${SKBUILD_SCRIPTS_DIR}" ${wheel_only})
endif()
