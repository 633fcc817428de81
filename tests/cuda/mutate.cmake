# The two steps of a mutant; see mutants.cmake.
if(DEFINED FROM)
  file(READ ${FROM} original)
  string(REGEX REPLACE "${TEXT}" "${REPLACEMENT}" mutated "${original}")
  if(mutated STREQUAL original)
    message(FATAL_ERROR "${FROM} no longer has '${TEXT}'; update tests/cuda/mutants.cmake")
  endif()
  file(WRITE ${TO} "${mutated}")
  return()
endif()

cmake_path(GET PROGRAM FILENAME name)
execute_process(COMMAND ${PROGRAM} --gtest_fail_fast RESULT_VARIABLE result OUTPUT_VARIABLE output
                ERROR_VARIABLE output)
string(REPLACE "]" "" output "${output}")  # A bracket would stop CMake from splitting the list.
string(REGEX MATCHALL "RUN +[^\n]+" started "${output}")
if(result EQUAL 0 OR NOT started)
  message(FATAL_ERROR "no test caught ${name}")
endif()
# The tests after the first failure are skipped, and a crash leaves no line of its own.
if(NOT output MATCHES "FAILED +([^ ,\n]+)")
  list(GET started -1 last)
  string(REGEX MATCH "RUN +(.+)" last "${last}")
endif()
message(STATUS "${name} was caught by ${CMAKE_MATCH_1}")
