# `cmake --build build --target cuda_mutants` shows that the simulator's tests bite. Each mutant is
# the test program with one line taken out of a copy of one shipped file, and it must fail.
add_custom_target(cuda_mutants)

# reckv_mutant(<name> <file> <text> <replacement> [<the source to compile, if the file is a header>])
function(reckv_mutant name file text replacement)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/mutants/${name})
  set(copy ${folder}/${file})
  list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/ OUTPUT_VARIABLE includer)
  set(script ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/mutate.cmake)
  add_custom_command(OUTPUT ${copy} DEPENDS ${PROJECT_SOURCE_DIR}/${file} ${script} VERBATIM
    COMMAND ${CMAKE_COMMAND} -DFROM=${PROJECT_SOURCE_DIR}/${file} -DTO=${copy} "-DTEXT=${text}"
            "-DREPLACEMENT=${replacement}" -P ${script})
  reckv_simulate_kernels(${copy} ${includer})

  # The linker sees the copy first, and prefers it to the library's own version.
  set(program cuda_mutant_${name})
  add_executable(${program} EXCLUDE_FROM_ALL ${copy} ${includer})
  reckv_configure(${program})
  target_compile_options(${program} PRIVATE -w)
  target_link_options(${program} PRIVATE LINKER:--allow-multiple-definition)
  target_include_directories(${program} PRIVATE ${folder} ${PROJECT_SOURCE_DIR})
  reckv_use_simulated_headers(${program})
  target_link_libraries(${program} PRIVATE
    cuda_contract cuda_sim_cases reckv_cuda_sim GTest::gtest_main)
  set_target_properties(${program} PROPERTIES
    RECKV_CUDA_LIBRARY reckv_cuda_sim EXPORT_COMPILE_COMMANDS OFF
    RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/mutants)
  add_custom_target(${program}_dies VERBATIM
    COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:${program}> -P ${script})
  add_dependencies(cuda_mutants ${program}_dies)
endfunction()

# The texts are regular expressions; a dot stands in for each semicolon, which CMake would split at.
reckv_mutant(stream_wait device/cuda/event_pool.cc "RECKV_CUDA_TRY.cudaStreamWaitEvent" "//")
reckv_mutant(k_barrier hstu/backend/cuda/attention/fused.cu "__syncthreads...  // K is" "//")
reckv_mutant(v_barrier hstu/backend/cuda/attention/fused.cu "__syncthreads...  // V is" "//")
reckv_mutant(k_copy_wait hstu/backend/cuda/attention/fused.cu "WaitForCopies...  // K" "//")
reckv_mutant(v_copy_wait hstu/backend/cuda/attention/fused.cu "WaitForCopies...  // V" "//")
reckv_mutant(low_bits hstu/backend/cuda/attention/fused.cu "Mma.Tf32.., sum, a_low" "//")
reckv_mutant(head_barrier hstu/backend/cuda/head_kernel.cu "__syncthreads..." "")
set(scores hstu/backend/cuda/attention/scores.cuh)
reckv_mutant(causal_mask ${scores} "column <= last.half." "true" hstu/backend/cuda/attention/fused.cu)
reckv_mutant(marks_barrier ${scores} "__syncthreads...  // V has" "//" hstu/backend/cuda/attention/fused.cu)
reckv_mutant(one_attempt ${scores} "number == kLast" "true" hstu/backend/cuda/attention/fused.cu)
reckv_mutant(staging_wait hstu/backend/cuda/workspace.cc "RECKV_CUDA_TRY.cudaEventSynchronize" "//")
reckv_mutant(growth_wait hstu/backend/cuda/workspace.cc "RECKV_CUDA_TRY.cudaStreamSynchronize" "//")
reckv_mutant(graphs_beyond_limits hstu/backend/cuda/workspace.cc "replays_ = fits &&" "replays_ = true ||")
reckv_mutant(nccl_launch_lock device/cuda/nccl_links.cc "no_allocations.AllocatorLock.."
             "no_allocations(*new std::shared_timed_mutex")
reckv_mutant(nccl_abort_in_turn device/cuda/nccl_links.cc "threads.emplace_back.abort, " "abort(")
