reckv_library(bench
  SOURCES outputs.cc settings.cc sizing.cc
          logs/cells.cc logs/column_choices.cc logs/column_names.cc logs/column_values.cc
          logs/columns.cc logs/events.cc logs/json_rows.cc logs/layout.cc logs/reader.cc logs/times.cc
          report/charts.cc report/conclusion.cc report/page.cc report/report_json.cc
          report/report_text.cc report/sections.cc report/summary.cc report/table.cc report/words.cc
          scenarios/check.cc scenarios/requests.cc scenarios/stage.cc scenarios/sweep.cc
          scratch/scratch_cache.cc scratch/scratch_store.cc scratch/ssd_folder.cc
          workload/advice.cc workload/conclusion.cc workload/data_spec.cc workload/dry_cache.cc
          workload/load.cc workload/measure_costs.cc workload/replay.cc workload/report_text.cc
          workload/run.cc workload/settings.cc workload/simulate.cc workload/simulator.cc
          workload/slo.cc workload/synthetic.cc workload/trace.cc workload/traffic.cc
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
