# Generated when the tree is configured, so that a linter finds the header without a build.
set(generated ${CMAKE_CURRENT_BINARY_DIR}/inference.pb.cc)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS inference.proto)
if(${CMAKE_CURRENT_SOURCE_DIR}/inference.proto IS_NEWER_THAN ${generated})
  execute_process(COMMAND ${RECKV_PROTOC} --cpp_out=${CMAKE_CURRENT_BINARY_DIR} inference.proto
                  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR} COMMAND_ERROR_IS_FATAL ANY)
endif()

set(core cache_set.cc call.cc hstu_tensors.cc http_json.cc http_routes.cc inflate.cc listener.cc
         memory_budget.cc protocol.cc repository.cc server_metrics.cc service.cc shape_folders.cc
         submission.cc upload.cc workers.cc)
reckv_library(server
  SOURCES ${core} grpc_call.cc grpc_methods.cc grpc_server.cc http_server.cc ${generated}
  LINK reckv::engine reckv::storage reckv::base reckv_server_libraries absl::cleanup
       absl::function_ref absl::str_format absl::strings
       nlohmann_json::nlohmann_json Threads::Threads)
target_include_directories(reckv_server SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_compile_definitions(reckv_server PRIVATE RECKV_VERSION="${PROJECT_VERSION}"
                           BOOST_ASIO_DISABLE_CO_AWAIT BOOST_ASIO_DISABLE_CONCEPTS)
# More would only lengthen the build: a request spends some tens of microseconds here.
target_compile_options(reckv_server PRIVATE $<$<CONFIG:Release>:-O1>)
set_source_files_properties(${generated} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -w)
# The files that include gRPC's or Boost's large headers are compiled apart from the rest.
set_target_properties(reckv_server PROPERTIES UNITY_BUILD_MODE GROUP)
set_source_files_properties(grpc_call.cc grpc_methods.cc grpc_server.cc PROPERTIES UNITY_GROUP grpc)
set_source_files_properties(${core} PROPERTIES UNITY_GROUP core)
