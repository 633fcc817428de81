# A service that builds RecKV as a part of itself, from RECKV_FOLDER or from RECKV_GIT_URL.
cmake_minimum_required(VERSION 3.25)
project(service LANGUAGES CXX)
enable_testing()

if(RECKV_GIT_URL)
  include(FetchContent)
  FetchContent_Declare(reckv GIT_REPOSITORY ${RECKV_GIT_URL} GIT_TAG main)
  FetchContent_MakeAvailable(reckv)
else()
  find_package(absl REQUIRED)  # A service brings its own.
  add_subdirectory(${RECKV_FOLDER} reckv)
endif()

add_executable(ranker ${reckv_SOURCE_DIR}/examples/ranker/main.cc)
target_link_libraries(ranker PRIVATE reckv::hstu)
