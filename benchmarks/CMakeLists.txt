reckv_library(bench
  SOURCES check.cc report_json.cc report_text.cc requests.cc settings.cc sizing.cc ssd_folder.cc
          stage.cc summary.cc sweep.cc
  LINK reckv::base reckv::cli reckv::hstu reckv::runtime reckv::storage absl::str_format
       absl::strings nlohmann_json::nlohmann_json)

add_executable(flexkv_bench main.cc)
reckv_configure(flexkv_bench)
target_include_directories(flexkv_bench PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(flexkv_bench PRIVATE reckv::bench reckv::cli reckv::hstu absl::str_format)

if(RECKV_BUILD_MICROBENCH)
  add_subdirectory(micro)
endif()
