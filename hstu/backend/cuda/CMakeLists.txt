set(sources attention/check.cc attention/fused.cu attention/schedule.cc attention/simple.cu
            attention/time_cells.cc capture.cc cuda_backend.cc device_model.cc hash_kernels.cu
            head_kernel.cu input_kernels.cu linears.cc pass_layout.cc row_kernels.cu
            stages.cc workspace.cc)
# The simulator compiles the same files.
set_property(DIRECTORY PROPERTY RECKV_CUDA_SOURCES ${sources})

if(NOT RECKV_CUDA)
  reckv_library(cuda_backend SOURCES without_cuda.cc LINK reckv::cuda_device absl::function_ref)
  return()
endif()

reckv_library(cuda_backend
  SOURCES ${sources}
  LINK reckv::base reckv::cuda_device CUDA::cudart_static absl::function_ref absl::str_format)
# A kernel that spills registers is a warning, and so under RECKV_WERROR an error.
target_compile_options(reckv_cuda_backend PRIVATE
  $<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-local-memory-usage>)
if(RECKV_BUILD_TESTS)
  # The tests read the very PTX that goes into the library. Its names depend on the architectures.
  string(MD5 architectures "${CMAKE_CUDA_ARCHITECTURES}")
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/ptx-${architectures})
  file(MAKE_DIRECTORY ${folder})
  set_source_files_properties(attention/fused.cu PROPERTIES
                              COMPILE_OPTIONS "--keep;--keep-dir=${folder}")
  set_target_properties(reckv_cuda_backend PROPERTIES RECKV_PTX_DIR ${folder})
endif()
target_include_directories(reckv_cuda_backend SYSTEM PRIVATE ${RECKV_CUBLASLT_INCLUDE_DIR})
