# The settings that every target of this project shares. None of them reaches a user's targets.
function(reckv_configure target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  set_target_properties(${target} PROPERTIES CXX_EXTENSIONS OFF POSITION_INDEPENDENT_CODE ON
                        UNITY_BUILD_BATCH_SIZE 0)  # A unity build has one file for each target.
  target_include_directories(${target}
    PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  set(flags -Wall -Wextra -Wno-missing-field-initializers
      $<$<CXX_COMPILER_ID:Clang>:-Wthread-safety> $<$<BOOL:${RECKV_WERROR}>:-Werror>
      # Only the kernels decide where a multiply and an add fuse; bit-identical logits rely on it.
      -ffp-contract=off)
  if(RECKV_SANITIZE)
    list(APPEND flags -fsanitize=${RECKV_SANITIZE} -fno-sanitize-recover=all
         -fno-omit-frame-pointer)
    target_link_options(${target} PUBLIC -fsanitize=${RECKV_SANITIZE})
  endif()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
  # CMake 3.25.1 does not know that nvcc has C++20.
  set(flags -std=c++20 -lineinfo $<$<BOOL:${RECKV_WERROR}>:--Werror=all-warnings>)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
endfunction()

# For a file of Highway kernels. Highway includes it once for each SIMD target, which it cannot do
# from inside a unity file, and without optimisation it is too slow to test. UBSan's checks in its
# unrolled loops would take minutes to compile, and ASan's take a third of the time as calls.
function(reckv_simd_source file)
  set(sanitized -O1 -fno-sanitize=undefined)
  if(RECKV_SANITIZE MATCHES address)
    list(APPEND sanitized -fsanitize-address-outline-instrumentation)
  endif()
  set_source_files_properties(${file} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
                              COMPILE_OPTIONS "$<$<CONFIG:Sanitized>:${sanitized}>")
  # Highway leaves out its "broken" targets as well as those that base/simd_targets.h disables, and
  # always keeps a portable one.
  if(RECKV_ONLY_FOR MATCHES "AVX3|AVX2|SSE4")
    set_source_files_properties(${file} PROPERTIES COMPILE_DEFINITIONS
      "HWY_BROKEN_TARGETS=((HWY_AVX3|HWY_AVX2|HWY_SSE4)&~HWY_${CMAKE_MATCH_0})")
  endif()
endfunction()

# reckv_library(<name> SOURCES ... [LINK ...]) makes the static library reckv_<name>, which may
# include the project's internal headers.
function(reckv_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINK")
  add_library(reckv_${name} STATIC ${arg_SOURCES})
  add_library(reckv::${name} ALIAS reckv_${name})
  reckv_configure(reckv_${name})
  target_include_directories(reckv_${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(reckv_${name} PRIVATE ${arg_LINK})
endfunction()
