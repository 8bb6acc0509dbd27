# The programs through which interfaces.py times the C++ and C interfaces.
enable_language(C)

add_executable(time_cpp_api time_cpp_api.cpp)
target_link_libraries(time_cpp_api PRIVATE nopad::nopad)

add_executable(time_c_api time_c_api.c)
target_link_libraries(time_c_api PRIVATE nopad::nopad)
set_target_properties(time_c_api PROPERTIES C_STANDARD 23)
