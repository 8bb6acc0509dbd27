cmake_minimum_required(VERSION 3.24...4.4)
project(people LANGUAGES C)

set(CMAKE_C_STANDARD 99)
find_package(nopad REQUIRED)
add_executable(people main.c)
target_link_libraries(people PRIVATE nopad::c)
