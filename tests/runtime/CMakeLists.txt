reckv_library(toy_machine
  SOURCES ../support/fake_machine.cc ../support/toy_model.cc
  LINK reckv::runtime reckv::storage reckv::base absl::str_format)

reckv_test(runtime_test
  SOURCES bus_test.cc codec_test.cc erasure_test.cc faults_test.cc former_test.cc inputs_test.cc
          kv_cache_test.cc placement_test.cc process_test.cc promise_test.cc reads_test.cc
          restart_test.cc restore_test.cc retire_test.cc simulation_test.cc spare_test.cc
          third_tier_test.cc tier_index_test.cc workers_test.cc
  LINK reckv::toy_machine reckv::runtime reckv::storage absl::flat_hash_map absl::flat_hash_set)

if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  set(includes $<TARGET_PROPERTY:reckv_runtime,INCLUDE_DIRECTORIES>)
  add_test(NAME ClangRejectsMisusesOfTheCacheLock
           COMMAND ${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only -Wthread-safety -Xclang -verify
                   "-I$<JOIN:${includes},;-I>" ${CMAKE_CURRENT_SOURCE_DIR}/lock_marks.cc
           COMMAND_EXPAND_LISTS)
  set_tests_properties(ClangRejectsMisusesOfTheCacheLock PROPERTIES LABELS cpu)
endif()
