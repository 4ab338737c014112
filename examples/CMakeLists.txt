cmake_minimum_required(VERSION 3.25)
project(nybble_examples LANGUAGES CXX)

find_package(nybble REQUIRED)

add_executable(run_layer run_layer.cpp)
target_link_libraries(run_layer PRIVATE nybble::checkpoint)
