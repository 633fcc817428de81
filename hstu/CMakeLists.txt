reckv_library(hstu
  SOURCES model.cc model_diff.cc stack.cc
          weights/id_table.cc weights/random_weights.cc weights/row_digests.cc weights/trunk.cc
          weights/files/file_progress.cc
          weights/files/file_watch.cc weights/files/finite.cc weights/files/gaps.cc
          weights/files/model_config.cc weights/files/model_files.cc
          weights/files/safetensors.cc weights/files/weights_file.cc
          backend/backend_choice.cc backend/cpu/attention.cc backend/cpu/backend.cc
          backend/cpu/balance.cc backend/cpu/kernels.cc backend/cpu/linear.cc
          backend/cpu/pair_bias.cc backend/cpu/pass.cc backend/cpu/pass_inputs.cc
          backend/cpu/processor.cc backend/cpu/thread_pool.cc
          input/former_keys.cc input/gather_rows.cc input/history_cap.cc input/history_group.cc
          input/id_request.cc input/request_rows.cc input/request_times.cc input/token_table.cc
          input/vector_request.cc
          run/arithmetic.cc run/audit.cc run/cache_pages.cc run/compute_meter.cc run/loaded_model.cc
          run/pass_plan.cc run/probes.cc run/runner.cc run/scratch_pages.cc
          output/catalogue.cc output/finish_meter.cc output/finisher.cc output/ranking.cc
          output/ranking_rates.cc output/scan.cc output/shortlist.cc
  LINK reckv::runtime reckv::device reckv::storage reckv::base absl::cleanup absl::function_ref
       absl::hash absl::int128 absl::str_format absl::strings hwy::hwy absl::flat_hash_map
       absl::flat_hash_set Threads::Threads)

add_subdirectory(backend/cuda)
reckv_link_cuda(reckv_hstu reckv::cuda_backend)

reckv_simd_source(backend/cpu/kernels.cc)
