reckv_library(bench
  SOURCES run_workload.cc common/block_sizes.cc
          scratch/scratch_cache.cc scratch/scratch_store.cc scratch/temporary_ssd.cc
          logs/cells.cc logs/column_names.cc logs/column_values.cc
          logs/columns.cc logs/events.cc logs/json_rows.cc logs/layout.cc logs/reader.cc
          logs/row_splitter.cc logs/times.cc
          workload/data_spec.cc workload/schedule.cc workload/synthetic.cc workload/trace.cc
          workload/traffic.cc
          settings/outputs.cc settings/server_flags.cc settings/settings.cc
          settings/workload_flags.cc
          scenarios/check.cc scenarios/requests.cc scenarios/scenario_cache.cc scenarios/sweep.cc
          scenarios/sweep_sizes.cc
          replay/deployment.cc replay/replay.cc replay/send_load.cc replay/slo.cc
          server/remote_model.cc server/server_run.cc server/tensors.cc server/told_shape.cc
          sizing/advice.cc sizing/dry_cache.cc sizing/measure_costs.cc sizing/simulator.cc
          sizing/sizing.cc
          report/answer.cc report/charts.cc report/conclusion.cc report/page.cc report/report_json.cc
          report/sections.cc report/server_text.cc report/table.cc report/words.cc
          report/workload_conclusion.cc report/workload_text.cc
  LINK reckv::base reckv::cli reckv::engine reckv::hstu reckv::http reckv::runtime reckv::storage
       absl::flat_hash_map absl::flat_hash_set absl::inlined_vector absl::str_format absl::strings absl::time
       nlohmann_json::nlohmann_json)
# It runs once, and optimising JSON would double the time that this library takes to compile.
set_source_files_properties(report/report_json.cc PROPERTIES COMPILE_OPTIONS -O0)

reckv_library(paced
  SOURCES paced/paced_gpu.cc paced/simulated_engine.cc
  LINK reckv::base reckv::engine reckv::hstu reckv::runtime absl::flat_hash_map absl::inlined_vector)

add_executable(flexkv_bench main.cc)
reckv_configure(flexkv_bench)
target_include_directories(flexkv_bench PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(flexkv_bench PRIVATE reckv::bench reckv::cli reckv::hstu absl::str_format)

if(RECKV_BUILD_MICROBENCH)
  add_subdirectory(micro)
endif()
