find_package(benchmark REQUIRED)

add_executable(reckv_microbench ceilings.cc kernels.cc)
reckv_configure(reckv_microbench)
target_include_directories(reckv_microbench PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(reckv_microbench PRIVATE
  reckv::hstu reckv::storage reckv::base absl::strings hwy::hwy benchmark::benchmark_main)

# Loaded only when its suite runs: OpenBLAS starts spinning threads, which would disturb the others.
target_link_libraries(reckv_microbench PRIVATE ${CMAKE_DL_LIBS})
