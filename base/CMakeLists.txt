reckv_library(base
  SOURCES config_file.cc hash.cc log.cc machine.cc nearest_name.cc option_table.cc options.cc
          quote.cc remote_url.cc text_file.cc yaml_tree.cc
  LINK absl::str_format absl::strings PkgConfig::libxxhash Threads::Threads yaml-cpp)

# Only some builds of libxxhash choose their vector width at run time.
include(CheckCXXSymbolExists)
block()
  set(CMAKE_REQUIRED_LIBRARIES PkgConfig::libxxhash)
  check_cxx_symbol_exists(XXH3_128bits_dispatch xxh_x86dispatch.h RECKV_XXHASH_DISPATCH)
endblock()
if(RECKV_XXHASH_DISPATCH)
  target_compile_definitions(reckv_base PRIVATE RECKV_XXHASH_DISPATCH)
endif()
