# These targets know the cache and the model only through the installed headers, as a service that
# embeds RecKV would. From base/ they borrow JSON and the shorthands for a Status.
reckv_library(commands SOURCES answer_json.cc folder_commands.cc inspect_release.cc
                               request_line.cc score.cc scorer.cc
              LINK reckv::base absl::str_format absl::strings)
target_link_libraries(reckv_commands PUBLIC reckv::cli reckv::hstu reckv::runtime reckv::storage)

add_executable(reckv main.cc)
reckv_configure(reckv)
target_include_directories(reckv PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(reckv PRIVATE reckv_commands)
