reckv_library(bench
  SOURCES settings/outputs.cc settings/settings.cc scenarios/sweep_sizes.cc
          logs/cells.cc logs/column_choices.cc logs/column_names.cc logs/column_values.cc
          logs/columns.cc logs/events.cc logs/json_rows.cc logs/layout.cc logs/reader.cc logs/times.cc
          report/charts.cc report/conclusion.cc report/page.cc report/report_json.cc
          report/report_text.cc report/sections.cc report/summary.cc report/table.cc report/words.cc
          scenarios/check.cc scenarios/requests.cc scenarios/scenario_cache.cc scenarios/sweep.cc
          scratch/scratch_cache.cc scratch/scratch_store.cc scratch/temporary_ssd.cc
          sizing/advice.cc report/workload_conclusion.cc workload/data_spec.cc sizing/dry_cache.cc
          replay/send_load.cc sizing/measure_costs.cc replay/replay.cc report/workload_text.cc
          run_workload.cc settings/workload_flags.cc sizing/sizing.cc sizing/simulator.cc
          replay/slo.cc workload/synthetic.cc workload/trace.cc workload/traffic.cc
  LINK reckv::base reckv::cli reckv::engine reckv::hstu reckv::runtime reckv::storage absl::flat_hash_map
       absl::flat_hash_set absl::inlined_vector
       absl::str_format absl::strings nlohmann_json::nlohmann_json)
# It runs once, and optimising JSON would double the time that this library takes to compile.
set_source_files_properties(report/report_json.cc PROPERTIES COMPILE_OPTIONS -O0)

add_executable(flexkv_bench main.cc)
reckv_configure(flexkv_bench)
target_include_directories(flexkv_bench PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(flexkv_bench PRIVATE reckv::bench reckv::cli reckv::hstu absl::str_format)

if(RECKV_BUILD_MICROBENCH)
  add_subdirectory(micro)
endif()
