# The files that `cmake --install` installs for C and C++ programs. The wheel's files are listed in python/CMakeLists.txt.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# These headers are the public interface.
set(headers nested/box_batch.h nested/image_batch.h nested/layout.h
            nested/segment_batch.h nested/token_batch.h
            ops/attention.h ops/layers.h ops/nms.h ops/precision.h ops/roi.h
            detection/c_api.h detection/detections.h detection/detector.h detection/network.h)
list(TRANSFORM headers PREPEND "${PROJECT_BINARY_DIR}/include/nopad/")
target_sources(nopad PUBLIC FILE_SET HEADERS BASE_DIRS "${PROJECT_BINARY_DIR}/include" FILES ${headers})
set_target_properties(nopad PROPERTIES VERIFY_INTERFACE_HEADER_SETS ON)
install(FILES detection/models/nopad-person.safetensors DESTINATION "${CMAKE_INSTALL_LIBDIR}")

install(TARGETS nopad EXPORT nopadTargets FILE_SET HEADERS INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
# nopad::c is the target for C programs, which need neither torch's headers nor C++20.
add_library(nopad_for_c INTERFACE)
target_include_directories(nopad_for_c INTERFACE $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>)
target_link_libraries(nopad_for_c INTERFACE $<LINK_ONLY:nopad>)
set_target_properties(nopad_for_c PROPERTIES EXPORT_NAME c)
install(TARGETS nopad_for_c EXPORT nopadTargets INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
if(TARGET nopad_with_cuda)
  set_target_properties(nopad_with_cuda PROPERTIES EXPORT_NAME cuda)
  install(TARGETS nopad_with_cuda EXPORT nopadTargets)
endif()
if(TARGET nopad-detect)
  set_property(TARGET nopad-detect APPEND PROPERTY INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")
  install(TARGETS nopad-detect)
endif()
# A wheel must not look for libraries in its temporary build directory.
foreach(target nopad nopad-detect)
  if(TARGET ${target} AND NOT SKBUILD_STATE STREQUAL "wheel")
    set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH "${TORCH_ROOT}/lib")
  endif()
endforeach()

set(package "${CMAKE_INSTALL_LIBDIR}/cmake/nopad")
configure_file(cmake/nopadConfig.cmake.in nopadConfig.cmake @ONLY)
write_basic_package_version_file(nopadConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT nopadTargets NAMESPACE nopad:: DESTINATION "${package}")
install(FILES cmake/Torch.cmake "${PROJECT_BINARY_DIR}/nopadConfig.cmake"
              "${PROJECT_BINARY_DIR}/nopadConfigVersion.cmake" DESTINATION "${package}")
