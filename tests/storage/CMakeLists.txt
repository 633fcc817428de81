reckv_test(storage_test
  SOURCES folder_lock_test.cc fork_test.cc merged_reads_test.cc registered_buffers_test.cc
  LINK reckv::storage)
target_compile_options(storage_test PRIVATE -O0)
