reckv_library(storage
  SOURCES arena.cc block_image.cc
          io/close_on_fork.cc io/doorbell.cc io/file.cc io/io_engine.cc io/io_queue.cc
          io/registered_buffers.cc io/thread_engine.cc io/uring_engine.cc
          ssd/block_store.cc ssd/folder_lock.cc ssd/folder_tree.cc ssd/ssd_files.cc
          ssd/ssd_folder.cc ssd/ssd_format.cc
  LINK reckv::base absl::flat_hash_map absl::flat_hash_set absl::function_ref absl::str_format
       absl::strings PkgConfig::liburing Threads::Threads)

if(RECKV_REMOTE)
  target_sources(reckv_storage PRIVATE
    redis/redis_channel.cc redis/redis_cluster.cc redis/redis_connection.cc
    redis/redis_identity.cc redis/redis_node.cc redis/redis_slots.cc redis/redis_store.cc
    redis/redis_sweep.cc redis/byte_stream.cc redis/tls.cc redis/tls_settings.cc)
  target_link_libraries(reckv_storage PRIVATE PkgConfig::hiredis PkgConfig::openssl)
else()
  target_sources(reckv_storage PRIVATE redis/redis_absent.cc)
endif()
