# Checks of what nvcc has emitted, and of the simulator against NVIDIA's own tables.
get_target_property(ptx_dir reckv_cuda_backend RECKV_PTX_DIR)

if(NOT RECKV_CUDA_SIMULATOR)
  return()
endif()

reckv_test(ptx_test SOURCES instructions.cc kernel.cc ptx_test.cc ../simulated_targets.cc
           LINK reckv::hstu reckv_cuda_sim LABEL cuda_sim)
reckv_use_simulated_headers(ptx_test)
set_target_properties(ptx_test PROPERTIES RECKV_CUDA_LIBRARY reckv_cuda_sim)
target_compile_definitions(ptx_test PRIVATE RECKV_PTX_DIR="${ptx_dir}")
add_dependencies(ptx_test reckv_cuda_backend)

# scripts/test.sh puts CuTe in that folder.
find_path(RECKV_CUTE_INCLUDE_DIR cute/tensor.hpp NO_CACHE
          HINTS ${PROJECT_SOURCE_DIR}/build/cutlass/cutlass_library/source/include)
if(RECKV_CUTE_INCLUDE_DIR)
  reckv_test(cute_test SOURCES cute_test.cc ../sim/warp_instructions.cc LABEL cuda_sim)
  target_include_directories(cute_test SYSTEM PRIVATE ${RECKV_CUTE_INCLUDE_DIR}
                             ${CUDAToolkit_INCLUDE_DIRS} ${CUDAToolkit_INCLUDE_DIRS}/cccl)
else()
  message(STATUS "RecKV: without cute_test (set RECKV_CUTE_INCLUDE_DIR to CUTLASS's headers)")
endif()
