reckv_test(remote_test
  SOURCES balancer_test.cc cluster_test.cc connection_test.cc failover_test.cc forwarder.cc
          redis_server.cc remote_tier_test.cc transport_test.cc
  LINK reckv::toy_machine reckv::runtime reckv::storage PkgConfig::hiredis)
target_compile_options(remote_test PRIVATE -O0)

if(RECKV_BUILD_PROGRAMS)
  target_sources(remote_test PRIVATE ../programs/process.cc programs_test.cc)
  add_dependencies(remote_test flexkv_bench reckv)
  target_compile_definitions(remote_test PRIVATE
    RECKV_BENCH_PROGRAM="$<TARGET_FILE:flexkv_bench>" RECKV_PROGRAM="$<TARGET_FILE:reckv>")
endif()
