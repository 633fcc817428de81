cmake_minimum_required(VERSION 3.25)
project(reckv VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "A tiered KV cache and runtime for HSTU recommendation models")

option(RECKV_BUILD_PROGRAMS "Build reckv and the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(RECKV_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(RECKV_BUILD_MICROBENCH "Build reckv_microbench with the programs" ON)
option(RECKV_BUILD_PYTHON "Build the Python extension; pip turns this on" OFF)
option(RECKV_INSTALL "Add the install rules" ${PROJECT_IS_TOP_LEVEL})
option(RECKV_WERROR "Treat warnings as errors" OFF)
set(RECKV_SANITIZE "" CACHE STRING "A value for -fsanitize, such as address,undefined")
set(RECKV_ONLY_FOR "" CACHE STRING
    "One machine's processor and GPUs, as in AVX3;sm_90, to compile no kernels for others")

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endif()

include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)
include(cmake/Cuda.cmake)
include(cmake/Server.cmake)

# Ninja starts its steps in this order, and the longest one would leave the other cores idle if last.
if(RECKV_BUILD_PROGRAMS)
  add_subdirectory(benchmarks)
endif()
add_subdirectory(base)
add_subdirectory(storage)
add_subdirectory(device)
add_subdirectory(runtime)
add_subdirectory(hstu)
add_subdirectory(serving)

if(RECKV_BUILD_PROGRAMS)
  add_subdirectory(cli)
endif()

if(RECKV_BUILD_PYTHON)
  add_subdirectory(python)
endif()

if(RECKV_INSTALL)
  include(cmake/Install.cmake)
endif()

if(RECKV_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
