reckv_library(runtime
  SOURCES backlog.cc block_geometry.cc block_keys.cc cache_core.cc claim.cc claims.cc
          cpu/codec_kernels.cc cpu/cpu_device.cc device_choice.cc downloader.cc eviction_order.cc
          folder_health.cc kv_cache.cc link_meter.cc lookup.cc metrics.cc platform.cc
          restore_planner.cc scheduler.cc
          fetcher.cc remote_reader.cc remote_tier.cc remote_writer.cc
          ssd_janitor.cc ssd_reader.cc ssd_recovery.cc ssd_writer.cc stats.cc step_state.cc
          tier_index.cc tiers.cc uploader.cc write_admission.cc
  LINK reckv::storage reckv::base absl::btree absl::fixed_array absl::flat_hash_map
       absl::flat_hash_set absl::inlined_vector absl::str_format absl::strings hwy::hwy
       Threads::Threads)

add_subdirectory(cuda)
reckv_link_cuda(reckv_runtime reckv::cuda_device)

reckv_simd_source(cpu/codec_kernels.cc)
