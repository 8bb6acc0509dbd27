# Searching for the header also finds the nlohmann_json wheel, or a copy in CMAKE_INCLUDE_PATH.
find_path(NLOHMANN_JSON_INCLUDE_DIR nlohmann/json.hpp PATH_SUFFIXES nlohmann_json/include REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp */*.cpp graph/*/*.cpp)
file(GLOB app_sources CONFIGURE_DEPENDS app/*.cpp)
list(REMOVE_ITEM sources ${app_sources})
nopad_add_layer(nopad_detection ${sources})
target_include_directories(nopad_detection SYSTEM PRIVATE "${NLOHMANN_JSON_INCLUDE_DIR}")
target_link_libraries(nopad_detection PRIVATE ${CMAKE_DL_LIBS})

# default_model_path() searches the directory of the library.
configure_file(models/nopad-person.safetensors "${PROJECT_BINARY_DIR}/nopad-person.safetensors" COPYONLY)

# The code of the detect commands. Only nopad-detect and the Python extension link it.
add_library(nopad_app STATIC EXCLUDE_FROM_ALL ${app_sources})
set_target_properties(nopad_app PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 20)
target_include_directories(nopad_app SYSTEM PRIVATE "${NLOHMANN_JSON_INCLUDE_DIR}")
target_link_libraries(nopad_app PUBLIC nopad::nopad)

if(NOPAD_APP)
  find_package(CLI11 QUIET)
  find_package(PkgConfig QUIET)
  if(PkgConfig_FOUND)
    pkg_check_modules(vips IMPORTED_TARGET vips-cpp>=8.12 libtiff-4)
    pkg_check_modules(yaml IMPORTED_TARGET yaml-0.1)
  endif()
endif()
if(NOPAD_APP AND CLI11_FOUND AND vips_FOUND AND yaml_FOUND)
  file(GLOB cli_sources CONFIGURE_DEPENDS app/cli/*.cpp)
  add_executable(nopad-detect ${cli_sources})
  target_compile_definitions(nopad-detect PRIVATE NOPAD_VERSION="${PROJECT_VERSION}")
  target_link_libraries(nopad-detect PRIVATE nopad_app CLI11::CLI11 PkgConfig::vips PkgConfig::yaml)
elseif(NOPAD_APP)
  message(STATUS "nopad-detect is not built: it needs libvips, libtiff, libyaml and CLI11")
endif()
