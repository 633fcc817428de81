reckv_library(base
  SOURCES hash.cc hash_words.cc json.cc log.cc machine.cc quote.cc text_file.cc
          config/config_file.cc config/flexkv_keys.cc config/folders.cc config/nearest_name.cc
          config/option_table.cc config/options.cc config/remote_url.cc config/yaml_tree.cc
  LINK absl::str_format absl::strings PkgConfig::libxxhash simdjson::simdjson Threads::Threads
       yaml-cpp)

# simdjson's header is slow to compile, and a program that reads no JSON should not load its library.
set_source_files_properties(json.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# Its loads must stay one word wide: see HashWords.
set_source_files_properties(hash_words.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
                            COMPILE_OPTIONS "-fno-tree-vectorize;-fno-tree-slp-vectorize")

# Only some builds of libxxhash choose their vector width at run time.
include(CheckCXXSymbolExists)
block()
  set(CMAKE_REQUIRED_LIBRARIES PkgConfig::libxxhash)
  check_cxx_symbol_exists(XXH3_128bits_dispatch xxh_x86dispatch.h RECKV_XXHASH_DISPATCH)
endblock()
if(RECKV_XXHASH_DISPATCH)
  target_compile_definitions(reckv_base PRIVATE RECKV_XXHASH_DISPATCH)
endif()
