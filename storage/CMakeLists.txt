reckv_library(storage
  SOURCES arena.cc block_image.cc block_store.cc doorbell.cc file.cc io_engine.cc io_queue.cc
          ssd_files.cc ssd_folder.cc ssd_format.cc thread_engine.cc uring_engine.cc
  LINK reckv::base absl::flat_hash_map absl::flat_hash_set absl::str_format absl::strings
       PkgConfig::liburing Threads::Threads)

if(RECKV_REMOTE)
  target_sources(reckv_storage PRIVATE
    redis_cluster.cc redis_connection.cc redis_node.cc redis_store.cc redis_sweep.cc)
  target_link_libraries(reckv_storage PRIVATE PkgConfig::hiredis)
else()
  target_sources(reckv_storage PRIVATE redis_absent.cc)
endif()
