reckv_test(options_test SOURCES config_file_test.cc options_test.cc)
target_compile_definitions(options_test PRIVATE
  RECKV_OPTIONS_PAGE="${PROJECT_SOURCE_DIR}/docs/options.md")
