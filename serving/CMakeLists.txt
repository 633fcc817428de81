reckv_library(engine
  SOURCES engine.cc probe.cc rollout.cc job/job.cc job/request_cost.cc
          queue/batch_schedule.cc queue/request_queue.cc queue/staging_order.cc
          spare/device_use.cc spare/spare_piece.cc spare/spare_queue.cc spare/spare_work.cc
  LINK reckv::base absl::btree absl::cleanup absl::flat_hash_map absl::function_ref
       absl::inlined_vector absl::str_format Threads::Threads)
target_link_libraries(reckv_engine PUBLIC reckv::hstu reckv::runtime)

if(RECKV_SERVER)
  add_subdirectory(server)
endif()
