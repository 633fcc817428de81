reckv_library(hstu
  SOURCES default_model.cc id_table.cc mapped_file.cc model_config.cc model_files.cc model_json.cc
          safetensors.cc
  LINK reckv::base reckv::storage absl::cleanup absl::hash absl::str_format absl::strings
       nlohmann_json::nlohmann_json)
