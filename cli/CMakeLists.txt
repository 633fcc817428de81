find_package(CLI11 2.1 REQUIRED)
find_package(ZLIB 1.2 REQUIRED)

# Glue that the programs share. It knows the cache and the model only through the installed headers.
reckv_library(cli
  SOURCES cleanup.cc files.cc flags.cc json.cc line_reader.cc option_flags.cc overwrites.cc
          program.cc temporary_folder.cc
  LINK reckv::base reckv::runtime CLI11::CLI11 nlohmann_json::nlohmann_json Threads::Threads
       ZLIB::ZLIB absl::str_format absl::strings absl::time)
target_include_directories(reckv_cli PUBLIC include)
set_source_files_properties(flags.cc PROPERTIES
  COMPILE_DEFINITIONS RECKV_VERSION="${PROJECT_VERSION}")
# Nothing here is hot, and optimising CLI11 would double the time that it takes to compile.
set_source_files_properties(flags.cc json.cc PROPERTIES COMPILE_OPTIONS -O0)

# libcurl takes milliseconds to load, so `reckv` itself does not link this.
reckv_library(http SOURCES http_client.cc http_url.cc
              LINK reckv::base reckv::cli PkgConfig::libcurl Threads::Threads absl::strings)

add_subdirectory(commands)
add_subdirectory(forget)
if(RECKV_SERVER)
  add_subdirectory(serve)
endif()
