# `cmake --install` and `cpack`: the programs, the headers, and a relocatable find_package(reckv).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/reckv)

# reckv_install_component(<name> <library>...) exports reckv::<library> for that component.
function(reckv_install_component component)
  foreach(name IN LISTS ARGN)
    set_target_properties(reckv_${name} PROPERTIES EXPORT_NAME ${name})
    install(TARGETS reckv_${name} EXPORT reckv-${component}
            INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  endforeach()
  install(EXPORT reckv-${component} NAMESPACE reckv:: DESTINATION ${package_dir}
          FILE reckv-${component}-targets.cmake)
endfunction()

reckv_install_component(runtime base storage cuda_device device runtime)
reckv_install_component(hstu cuda_backend hstu engine)
install(DIRECTORY include/reckv TYPE INCLUDE PATTERN internal EXCLUDE)

configure_package_config_file(cmake/reckv-config.cmake.in package/reckv-config.cmake
                              INSTALL_DESTINATION ${package_dir} NO_SET_AND_CHECK_MACRO)
write_basic_package_version_file(package/reckv-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/package/reckv-config.cmake
              ${PROJECT_BINARY_DIR}/package/reckv-config-version.cmake DESTINATION ${package_dir})

if(RECKV_BUILD_PROGRAMS)
  install(TARGETS reckv reckv-forget flexkv_bench)
  if(RECKV_SERVER)
    install(TARGETS reckv-serve)
  endif()
  if(RECKV_BUILD_MICROBENCH)
    install(TARGETS reckv_microbench OPTIONAL)
  endif()
endif()

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_SYSTEM_NAME linux-${CMAKE_SYSTEM_PROCESSOR})
  set(CPACK_SOURCE_GENERATOR "")  # git archive does that better.
  include(CPack)
endif()
