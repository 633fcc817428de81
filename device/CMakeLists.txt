reckv_library(device
  SOURCES cpu/codec_kernels.cc cpu/cpu_device.cc device_choice.cc topology.cc
  LINK reckv::storage reckv::base absl::str_format absl::strings hwy::hwy PkgConfig::numa)

add_subdirectory(cuda)
reckv_link_cuda(reckv_device reckv::cuda_device)

reckv_simd_source(cpu/codec_kernels.cc)
