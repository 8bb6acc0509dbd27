cmake_minimum_required(VERSION 3.24...4.4)
project(frames LANGUAGES CXX)

find_package(nopad REQUIRED)
add_executable(frames main.cpp)
target_link_libraries(frames PRIVATE nopad::nopad)
