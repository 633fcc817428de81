reckv_library(runtime
  SOURCES cache_core.cc grant.cc kv_cache.cc maintenance.cc metrics.cc platform.cc prefetch.cc
          scheduler.cc staged_forget.cc stats.cc step_state.cc
          index/block_geometry.cc index/block_keys.cc index/eviction_order.cc index/tier_index.cc
          plan/batch_plan.cc plan/link_meter.cc plan/read_schedule.cc plan/restore_planner.cc
          plan/write_admission.cc
          step/lookup.cc step/reservation.cc step/reservations.cc
          tiers/former_blocks.cc tiers/tiers.cc
          tiers/remote/remote_tier.cc
          tiers/ssd/ssd_doubts.cc tiers/ssd/ssd_eraser.cc tiers/ssd/ssd_folder.cc
          tiers/ssd/ssd_recovery.cc tiers/ssd/ssd_tier.cc
          transfer/downloader.cc transfer/read_queue.cc transfer/reader.cc
          transfer/remote_lookup.cc transfer/uploader.cc transfer/uploader_calls.cc
          transfer/uploader_jobs.cc transfer/write_queue.cc transfer/writer.cc
  LINK reckv::device reckv::storage reckv::base absl::btree absl::cleanup absl::function_ref
       absl::fixed_array absl::flat_hash_map
       absl::flat_hash_set absl::inlined_vector absl::str_format absl::strings Threads::Threads)
