cmake_minimum_required(VERSION 3.25)
project(ranker LANGUAGES CXX)

find_package(reckv 0.1 REQUIRED)

add_executable(ranker main.cc)
target_link_libraries(ranker PRIVATE reckv::hstu)
