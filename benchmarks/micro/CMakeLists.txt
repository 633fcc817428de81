find_package(benchmark REQUIRED)

add_executable(reckv_microbench
  cache.cc catalogue.cc ceilings.cc data_path.cc engine.cc kernels.cc keys.cc main.cc many_blocks.cc
  paced.cc removal.cc rows.cc serving.cc spare_work.cc ssd.cc transfers.cc versions.cc)
reckv_configure(reckv_microbench)
target_include_directories(reckv_microbench PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(reckv_microbench PRIVATE
  reckv::bench reckv::cli reckv::engine reckv::hstu reckv::paced reckv::runtime reckv::storage
  reckv::base absl::flat_hash_map absl::strings hwy::hwy benchmark::benchmark)

reckv_simd_source(ceilings.cc)

if(RECKV_REMOTE)
  target_sources(reckv_microbench PRIVATE remote.cc)
  target_link_libraries(reckv_microbench PRIVATE PkgConfig::hiredis)
endif()
