# Everything comes from the system; scripts/build.sh installs it on Debian. A project that adds this
# one may have brought a library already, and a program must not hold two of it.
#
# The minimum versions are those of Debian 12, the oldest that are tested.
if((CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12) OR
   (CMAKE_CXX_COMPILER_ID STREQUAL Clang AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 14))
  message(FATAL_ERROR "The compiler is ${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}, but "
                      "GCC 12 or Clang 14 is needed")
endif()
find_package(Threads REQUIRED)
if(NOT TARGET absl::strings)
  find_package(absl REQUIRED)
  # Its package file accepts only its exact version, and a build of its main branch has none.
  if(absl_VERSION AND absl_VERSION VERSION_LESS 20220623)
    message(FATAL_ERROR "Abseil is ${absl_VERSION}, but 20220623 or later is needed")
  endif()
endif()
if(NOT TARGET hwy::hwy)
  find_package(hwy REQUIRED)
  if(hwy_VERSION AND hwy_VERSION VERSION_LESS 1.0.3)
    message(FATAL_ERROR "Highway is ${hwy_VERSION}, but 1.0.3 or later is needed")
  endif()
endif()
if(NOT TARGET simdjson::simdjson)
  find_package(simdjson REQUIRED)
  # Its package file accepts only its own minor version.
  if(simdjson_VERSION VERSION_LESS 3.0)
    message(FATAL_ERROR "simdjson is ${simdjson_VERSION}, but 3.0 or later is needed")
  endif()
endif()
# The programs write their reports with nlohmann/json, and the tests read them with it.
if((RECKV_BUILD_PROGRAMS OR RECKV_BUILD_TESTS) AND NOT TARGET nlohmann_json::nlohmann_json)
  find_package(nlohmann_json 3.11 REQUIRED)
endif()
if(NOT TARGET yaml-cpp)
  find_package(yaml-cpp 0.7 REQUIRED)
endif()

# The installed package looks for the same modules.
find_package(PkgConfig REQUIRED)
set(reckv_pkg_config_modules liburing libxxhash numa)
pkg_check_modules(liburing REQUIRED IMPORTED_TARGET liburing>=2.3)
pkg_check_modules(libxxhash REQUIRED IMPORTED_TARGET libxxhash>=0.8.1)
pkg_check_modules(numa REQUIRED IMPORTED_TARGET numa>=2.0.16)
if(RECKV_BUILD_PROGRAMS)
  pkg_check_modules(libcurl REQUIRED IMPORTED_TARGET libcurl>=7.88)
endif()

# The remote tier is built if hiredis and OpenSSL are there.
# -DCMAKE_DISABLE_FIND_PACKAGE_hiredis=ON leaves it out.
set(RECKV_REMOTE OFF)
if(NOT CMAKE_DISABLE_FIND_PACKAGE_hiredis)
  pkg_check_modules(hiredis IMPORTED_TARGET hiredis>=0.14)
  pkg_check_modules(openssl IMPORTED_TARGET openssl>=3.0)
  if(hiredis_FOUND AND openssl_FOUND)
    set(RECKV_REMOTE ON)
    list(APPEND reckv_pkg_config_modules hiredis openssl)
  elseif(hiredis_FOUND)
    message(WARNING "The remote tier is left out, for lack of OpenSSL 3; install libssl-dev")
  endif()
endif()
