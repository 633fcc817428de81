reckv_test(programs_test
  SOURCES bench_test.cc log_shapes_test.cc overwrites_test.cc parts_test.cc process.cc score_test.cc
          scripts_test.cc sizing_test.cc traffic_test.cc workload_test.cc
  LINK reckv_commands reckv::bench nlohmann_json::nlohmann_json)
add_dependencies(programs_test flexkv_bench reckv)
target_compile_definitions(programs_test PRIVATE
  RECKV_BENCH_PROGRAM="$<TARGET_FILE:flexkv_bench>" RECKV_PROGRAM="$<TARGET_FILE:reckv>"
  RECKV_SCRIPTS_DIR="${PROJECT_SOURCE_DIR}/scripts")
# These tests only wait for programs, and JSON is slow to optimise.
target_compile_options(programs_test PRIVATE -O0)

reckv_test(dry_cache_test
  SOURCES dry_cache_test.cc
  LINK reckv::bench reckv::cli reckv::toy_machine reckv::runtime reckv::storage absl::flat_hash_set)
