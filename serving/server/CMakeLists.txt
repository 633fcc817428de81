# Generated when the tree is configured, so that a linter finds the headers without a build.
set(generated "")
foreach(proto grpc/wire.proto repository/model_config.proto)
  cmake_path(ABSOLUTE_PATH proto)
  cmake_path(GET proto PARENT_PATH folder)
  cmake_path(GET proto STEM stem)
  list(APPEND generated ${CMAKE_CURRENT_BINARY_DIR}/${stem}.pb.cc)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${proto})
  if(${proto} IS_NEWER_THAN ${CMAKE_CURRENT_BINARY_DIR}/${stem}.pb.cc)
    execute_process(COMMAND ${RECKV_PROTOC} --cpp_out=${CMAKE_CURRENT_BINARY_DIR} ${stem}.proto
                    WORKING_DIRECTORY ${folder} COMMAND_ERROR_IS_FATAL ANY)
  endif()
endforeach()

# The services need no generated code, only their descriptors as a list of bytes.
set(services health.proto inference.proto reflection.proto)
execute_process(COMMAND ${RECKV_PROTOC} -o${CMAKE_CURRENT_BINARY_DIR}/services.bin ${services}
                WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/grpc/services COMMAND_ERROR_IS_FATAL ANY)
file(READ ${CMAKE_CURRENT_BINARY_DIR}/services.bin descriptors HEX)
string(REGEX REPLACE "(..)" "0x\\1," descriptors ${descriptors})
file(CONFIGURE OUTPUT services.inc CONTENT ${descriptors})
list(TRANSFORM services PREPEND grpc/services/)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${services})

set(core call.cc hstu_tensors.cc inflate.cc listener.cc memory_budget.cc metadata.cc protocol.cc
         service.cc submission.cc tls_files.cc workers.cc
         erasure/folder_marks.cc erasure/forget_file.cc erasure/forget_list.cc
         erasure/store_eraser.cc
         http/json.cc http/routes.cc http/upload.cc
         monitoring/server_metrics.cc monitoring/slow_log.cc monitoring/statistics.cc
         repository/cache_set.cc repository/cache_set_metrics.cc repository/index.cc
         repository/lineup.cc repository/list_eraser.cc repository/list_eraser_store.cc
         repository/model_parameters.cc
         repository/listing.cc repository/repository.cc repository/served_set.cc
         repository/shape_folders.cc)
set(google grpc/call.cc grpc/credentials.cc grpc/health_watches.cc grpc/methods.cc grpc/queries.cc
           grpc/schema.cc grpc/server.cc repository/version_policy.cc)
reckv_library(server
  SOURCES ${core} ${google} http/server.cc ${generated}
  LINK reckv::engine reckv::storage reckv::base reckv_server_libraries absl::cleanup
       absl::flat_hash_set absl::function_ref absl::str_format absl::strings
       nlohmann_json::nlohmann_json Threads::Threads)
target_include_directories(reckv_server SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_compile_definitions(reckv_server PRIVATE RECKV_VERSION="${PROJECT_VERSION}"
                           BOOST_ASIO_DISABLE_CO_AWAIT BOOST_ASIO_DISABLE_CONCEPTS)
# More would only lengthen the build: a request spends some tens of microseconds here.
target_compile_options(reckv_server PRIVATE $<$<CONFIG:Release>:-O1>)
set_source_files_properties(${generated} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -w)
# The files that include the large headers of gRPC, protobuf or Boost are compiled apart from the rest.
set_target_properties(reckv_server PROPERTIES UNITY_BUILD_MODE GROUP)
set_source_files_properties(${google} PROPERTIES UNITY_GROUP google)
set_source_files_properties(${core} PROPERTIES UNITY_GROUP core)
