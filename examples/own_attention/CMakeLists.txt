cmake_minimum_required(VERSION 3.25)
project(own_attention LANGUAGES CXX)

find_package(reckv 0.1 REQUIRED COMPONENTS runtime)

add_executable(own_attention main.cc)
target_link_libraries(own_attention PRIVATE reckv::runtime)
