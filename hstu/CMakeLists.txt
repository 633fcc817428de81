reckv_library(hstu
  SOURCES arithmetic.cc backend_choice.cc catalogue.cc compute_meter.cc default_model.cc forward.cc
          history_group.cc id_table.cc model.cc pass_plan.cc ranker.cc ranker_steps.cc ranking.cc request.cc
          request_rows.cc request_times.cc stack.cc
          cpu/attention.cc cpu/backend.cc cpu/balance.cc cpu/kernels.cc cpu/linear.cc cpu/pair_bias.cc cpu/pass.cc
          cpu/pass_inputs.cc cpu/processor.cc cpu/thread_pool.cc
          files/file_progress.cc files/file_watch.cc files/finite.cc files/gaps.cc
          files/model_config.cc files/model_files.cc files/model_hash.cc
          files/model_json.cc files/safetensors.cc files/weights_file.cc
  LINK reckv::runtime reckv::device reckv::storage reckv::base absl::cleanup absl::function_ref
       absl::hash absl::str_format absl::strings hwy::hwy absl::flat_hash_map
       absl::flat_hash_set
       $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> Threads::Threads)

add_subdirectory(cuda)
reckv_link_cuda(reckv_hstu reckv::cuda_backend)

reckv_simd_source(cpu/kernels.cc)
