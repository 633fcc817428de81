# A program of its own, which `reckv forget` runs, so that the other subcommands load no libcurl.
add_executable(reckv-forget addresses.cc erasure.cc main.cc)
reckv_configure(reckv-forget)
target_include_directories(reckv-forget PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(reckv-forget PRIVATE reckv::base reckv::cli reckv::http absl::str_format
                                           absl::strings)
add_dependencies(reckv reckv-forget)
