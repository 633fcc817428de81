reckv_library(hstu
  SOURCES run/arithmetic.cc backend/backend_choice.cc output/catalogue.cc run/compute_meter.cc weights/random_weights.cc forward.cc
          input/history_group.cc weights/id_table.cc model.cc run/pass_plan.cc ranker.cc ranker_steps.cc output/ranking.cc input/id_request.cc
          input/request_rows.cc input/request_times.cc stack.cc
          backend/cpu/attention.cc backend/cpu/backend.cc backend/cpu/balance.cc backend/cpu/kernels.cc backend/cpu/linear.cc backend/cpu/pair_bias.cc backend/cpu/pass.cc
          backend/cpu/pass_inputs.cc backend/cpu/processor.cc backend/cpu/thread_pool.cc
          weights/files/file_progress.cc weights/files/file_watch.cc weights/files/finite.cc weights/files/gaps.cc
          weights/files/model_config.cc weights/files/model_files.cc weights/files/model_hash.cc
          weights/files/model_json.cc weights/files/safetensors.cc weights/files/weights_file.cc
  LINK reckv::runtime reckv::device reckv::storage reckv::base absl::cleanup absl::function_ref
       absl::hash absl::str_format absl::strings hwy::hwy absl::flat_hash_map
       absl::flat_hash_set
       $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> Threads::Threads)

add_subdirectory(backend/cuda)
reckv_link_cuda(reckv_hstu reckv::cuda_backend)

reckv_simd_source(backend/cpu/kernels.cc)
