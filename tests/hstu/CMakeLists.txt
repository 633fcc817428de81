# The JSON parser is slow to compile, so tests share one copy of what reads the goldens.
add_library(reckv_test_goldens STATIC ${PROJECT_SOURCE_DIR}/tests/support/hstu_goldens.cc)
reckv_configure(reckv_test_goldens)
target_include_directories(reckv_test_goldens PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_options(reckv_test_goldens PRIVATE -O0)
target_compile_definitions(reckv_test_goldens PRIVATE
  RECKV_TEST_DATA_DIR="${PROJECT_SOURCE_DIR}/tests/data"
  RECKV_EXTRA_DATA_DIR="${RECKV_EXTRA_DATA_DIR}")
target_link_libraries(reckv_test_goldens PRIVATE nlohmann_json::nlohmann_json)

reckv_test(hstu_test
  SOURCES arithmetic_test.cc cpu_kernels_test.cc finisher_test.cc gather_rows_test.cc
          inputs_codec_test.cc int16_test.cc model_files_test.cc model_test.cc non_finite_test.cc
          ranking_test.cc release_test.cc request_times_test.cc unsound_weights_test.cc
          variants_test.cc weights_file_test.cc workspace_pool_test.cc
  LINK reckv::toy_machine reckv::hstu reckv::runtime reckv_test_goldens)

if(RECKV_REMOTE)
  target_sources(hstu_test PRIVATE remote_release_test.cc ../remote/redis_server.cc)
  target_link_libraries(hstu_test PRIVATE PkgConfig::hiredis)
endif()
