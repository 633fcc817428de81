option(RECKV_CUDA_SIMULATOR "Test the CUDA sources on simulated GPUs" ON)
if(CMAKE_CXX_COMPILER_ID MATCHES Clang AND NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  set(RECKV_CUDA_SIMULATOR OFF)  # Its fibers need __builtin_longjmp.
endif()

# The contract tests know no CUDA header, so one compilation serves every flavour. They make their
# folders where they run, which lets them be carried to a machine with a GPU.
add_library(cuda_contract OBJECT device_contract_test.cc model_contract_test.cc
            non_finite_test.cc release_test.cc)
reckv_configure(cuda_contract)
target_include_directories(cuda_contract PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_options(cuda_contract PRIVATE -O1)
target_compile_definitions(cuda_contract PRIVATE RECKV_TEST_TEMP_DIR=".")
target_link_libraries(cuda_contract PUBLIC reckv::engine reckv_test_goldens GTest::gmock)

reckv_test(cuda_test SOURCES real_targets.cc LINK cuda_contract LABEL cuda)

if(RECKV_CUDA)
  target_sources(cuda_test PRIVATE application_test.cc kernels_test.cc real_libraries_test.cc stack_test.cc)
  target_link_libraries(cuda_test PRIVATE CUDA::cudart_static)

  add_executable(cuda_ceilings ceilings.cc)
  reckv_configure(cuda_ceilings)
  set_target_properties(cuda_ceilings PROPERTIES
                        RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  target_include_directories(cuda_ceilings PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(cuda_ceilings PRIVATE
    reckv::cuda_backend reckv::hstu reckv::cuda_device reckv::storage CUDA::cudart_static)
endif()

if(RECKV_CUDA_SIMULATOR)
  add_subdirectory(sim)

  add_library(cuda_sim_cases OBJECT application_test.cc faults_test.cc kernels_test.cc
              peer_faults_test.cc schedule_test.cc simulated_targets.cc simulator_test.cc
              stack_test.cc workspace_test.cc)
  reckv_configure(cuda_sim_cases)
  target_include_directories(cuda_sim_cases PRIVATE ${PROJECT_SOURCE_DIR})
  reckv_use_simulated_headers(cuda_sim_cases)
  target_compile_options(cuda_sim_cases PRIVATE -O1 -Wno-unknown-pragmas)
  target_compile_definitions(cuda_sim_cases PRIVATE
    RECKV_TEST_DATA_DIR="${PROJECT_SOURCE_DIR}/tests/data" RECKV_TEST_TEMP_DIR=".")
  target_link_libraries(cuda_sim_cases PRIVATE GTest::gmock)

  reckv_test(cuda_sim_test LINK cuda_contract cuda_sim_cases reckv_cuda_sim LABEL cuda_sim)
  set_target_properties(cuda_sim_test PROPERTIES RECKV_CUDA_LIBRARY reckv_cuda_sim)

  include(mutants.cmake)
endif()

if(RECKV_CUDA)
  add_subdirectory(ptx)
endif()
