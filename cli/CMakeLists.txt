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

add_subdirectory(commands)
if(RECKV_SERVER)
  add_subdirectory(serve)
endif()
