set(sources api.cc codec_kernels.cu copy_list.cc cuda_device.cc event_pool.cc probe.cc
            shared_library.cc)
# The simulator compiles the same files.
set_property(DIRECTORY PROPERTY RECKV_CUDA_SOURCES ${sources} nccl_links.cc)

if(NOT RECKV_CUDA)
  reckv_library(cuda_device SOURCES without_cuda.cc LINK absl::str_format)
  return()
endif()

# Only the CUDA runtime is linked, and statically, so a program starts on any machine.
reckv_library(cuda_device
  SOURCES ${sources}
  LINK reckv::base CUDA::cudart_static absl::function_ref absl::str_format absl::strings
       ${CMAKE_DL_LIBS})
set_property(SOURCE shared_library.cc
             PROPERTY COMPILE_DEFINITIONS RECKV_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")
if(RECKV_NCCL_INCLUDE_DIR)
  target_sources(reckv_cuda_device PRIVATE nccl_links.cc)
  target_include_directories(reckv_cuda_device SYSTEM PRIVATE ${RECKV_NCCL_INCLUDE_DIR})
else()
  target_sources(reckv_cuda_device PRIVATE without_nccl.cc)
endif()
