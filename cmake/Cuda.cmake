# Finds the CUDA toolkit, if there is one, and decides RECKV_CUDA.
#
# The runtime and the model are compiled the same way with or without it. They call a few functions
# (device/cuda/gpus.h, hstu/backend/cuda/cuda_backend.h), and the linker supplies the real ones, ones that
# say "no CUDA", or those of the tests' simulator.

# What follows from RECKV_ONLY_FOR stays out of the cache, so that clearing it restores the defaults.
string(REGEX MATCHALL "sm_[0-9a-z]+" reckv_only_gpus "${RECKV_ONLY_FOR}")
if(RECKV_ONLY_FOR AND NOT reckv_only_gpus AND NOT DEFINED RECKV_CUDA)
  set(RECKV_CUDA OFF)
endif()

if(NOT DEFINED RECKV_CUDA OR RECKV_CUDA)
  # The toolkit's installer does not put nvcc on the PATH.
  find_program(RECKV_NVCC nvcc HINTS ${CUDAToolkit_ROOT} ENV CUDA_PATH PATHS /usr/local/cuda
               PATH_SUFFIXES bin)
  mark_as_advanced(RECKV_NVCC)
  if(RECKV_NVCC AND NOT DEFINED ENV{CUDACXX})
    set(ENV{CUDACXX} ${RECKV_NVCC})
  endif()
  if(RECKV_CUDA AND NOT CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE)  # Look again: it may have been installed since.
  endif()
  if(DEFINED ENV{CUDACXX})
    include(CheckLanguage)
    check_language(CUDA)
  endif()
  if(CMAKE_CUDA_COMPILER)
    # Machine code runs on later GPUs of its major version. For any others the driver compiles the
    # PTX of 90, unless it is older than the toolkit.
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
      set(architectures 80-real 90)
      execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
      if(known MATCHES sm_120)
        list(APPEND architectures 100-real 120-real)
      endif()
      if(reckv_only_gpus)
        foreach(gpu IN LISTS reckv_only_gpus)
          if(known MATCHES "${gpu}(\n|$)" AND gpu MATCHES "^sm_([0-9]+)$")
            list(APPEND CMAKE_CUDA_ARCHITECTURES ${CMAKE_MATCH_1}-real)
          else()
            list(APPEND CMAKE_CUDA_ARCHITECTURES ${architectures})
          endif()
        endforeach()
        list(REMOVE_DUPLICATES CMAKE_CUDA_ARCHITECTURES)
      else()
        set(CMAKE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "The GPUs to compile for")
      endif()
    endif()
    enable_language(CUDA)
    find_package(CUDAToolkit 12.0 QUIET)
    find_path(RECKV_CUBLASLT_INCLUDE_DIR cublasLt.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
    find_path(RECKV_NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
    mark_as_advanced(RECKV_CUBLASLT_INCLUDE_DIR RECKV_NCCL_INCLUDE_DIR)
  endif()
endif()

set(reckv_cuda_usable OFF)
if(CMAKE_CUDA_COMPILER AND CUDAToolkit_FOUND AND RECKV_CUBLASLT_INCLUDE_DIR)
  set(reckv_cuda_usable ON)
endif()
option(RECKV_CUDA "Build the CUDA back end" ${reckv_cuda_usable})
if(RECKV_CUDA AND NOT reckv_cuda_usable)
  message(FATAL_ERROR "RECKV_CUDA is on, but no working nvcc 12 or later with the cuBLASLt headers "
                      "was found; set CMAKE_CUDA_COMPILER, or pass -DRECKV_CUDA=OFF")
elseif(RECKV_CUDA)
  message(STATUS "RecKV: CUDA ${CUDAToolkit_VERSION} for ${CMAKE_CUDA_ARCHITECTURES}")
elseif(RECKV_ONLY_FOR AND NOT reckv_only_gpus)
  message(STATUS "RecKV: without CUDA, since RECKV_ONLY_FOR names no GPU")
else()
  message(STATUS "RecKV: without CUDA (with a toolkit of version 12 or later, pass -DRECKV_CUDA=ON)")
endif()

# Links <target>'s users to <library>, except a program whose RECKV_CUDA_LIBRARY names another.
function(reckv_link_cuda target library)
  set(other "$<TARGET_PROPERTY:RECKV_CUDA_LIBRARY>")
  target_link_libraries(${target} INTERFACE
    "$<BUILD_INTERFACE:$<IF:$<BOOL:${other}>,${other},${library}>>" $<INSTALL_INTERFACE:${library}>)
endfunction()
