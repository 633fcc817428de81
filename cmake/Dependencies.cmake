# Everything comes from the system; scripts/build.sh installs it on Debian. A project that adds this
# one may have brought a library already, and a program must not hold two of it.
find_package(Threads REQUIRED)
if(NOT TARGET absl::strings)
  find_package(absl REQUIRED)
endif()
if(NOT TARGET hwy::hwy)
  find_package(hwy REQUIRED)
endif()
if(NOT TARGET nlohmann_json::nlohmann_json)
  find_package(nlohmann_json REQUIRED)
endif()
if(NOT TARGET yaml-cpp)
  find_package(yaml-cpp REQUIRED)
endif()

# The installed package looks for the same modules.
find_package(PkgConfig REQUIRED)
set(reckv_pkg_config_modules liburing libxxhash)
foreach(module IN LISTS reckv_pkg_config_modules)
  pkg_check_modules(${module} REQUIRED IMPORTED_TARGET ${module})
endforeach()

# The remote tier is built if hiredis is there. -DCMAKE_DISABLE_FIND_PACKAGE_hiredis=ON leaves it out.
set(RECKV_REMOTE OFF)
if(NOT CMAKE_DISABLE_FIND_PACKAGE_hiredis)
  pkg_check_modules(hiredis IMPORTED_TARGET hiredis)
  if(hiredis_FOUND)
    set(RECKV_REMOTE ON)
    list(APPEND reckv_pkg_config_modules hiredis)
  endif()
endif()
