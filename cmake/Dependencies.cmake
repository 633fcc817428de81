# Everything comes from the system; scripts/build.sh installs it on Debian.
find_package(Threads REQUIRED)
find_package(absl REQUIRED)
find_package(hwy REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(yaml-cpp REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(liburing REQUIRED IMPORTED_TARGET liburing)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)

# The remote tier is built if hiredis is there. -DCMAKE_DISABLE_FIND_PACKAGE_hiredis=ON leaves it out.
set(RECKV_REMOTE OFF)
if(NOT CMAKE_DISABLE_FIND_PACKAGE_hiredis)
  pkg_check_modules(hiredis IMPORTED_TARGET hiredis)
  set(RECKV_REMOTE ${hiredis_FOUND})
endif()
