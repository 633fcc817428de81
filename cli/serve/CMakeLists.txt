# A program of its own, which `reckv serve` runs, so that the other subcommands load no gRPC.
reckv_library(json_models SOURCES json_lines.cc json_models.cc json_rank.cc
              LINK reckv::server reckv_commands absl::function_ref absl::strings)

add_executable(reckv-serve main.cc settings.cc)
reckv_configure(reckv-serve)
target_include_directories(reckv-serve PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(reckv-serve PRIVATE reckv::json_models reckv::server reckv_commands)
add_dependencies(reckv reckv-serve)
