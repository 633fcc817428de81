reckv_library(hstu
  SOURCES backend_choice.cc compute_meter.cc
          default_model.cc forward.cc id_table.cc mapped_file.cc model.cc
          model_config.cc model_files.cc model_hash.cc model_json.cc pass_plan.cc ranker.cc
          ranking.cc request.cc safetensors.cc
          cpu/attention.cc cpu/backend.cc cpu/kernels.cc cpu/linear.cc cpu/pass.cc
          cpu/thread_pool.cc
  LINK reckv::runtime reckv::storage reckv::base absl::cleanup absl::function_ref absl::hash
       absl::str_format absl::strings hwy::hwy absl::flat_hash_set
       $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> Threads::Threads)

add_subdirectory(cuda)
reckv_link_cuda(reckv_hstu reckv::cuda_backend)

reckv_simd_source(cpu/kernels.cc)
