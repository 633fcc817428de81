# reckv_cuda_sim: the shipped CUDA sources, unchanged, over simulated GPUs. It needs no toolkit.

# Makes <target> see the simulator's headers where it asks for the toolkit's.
function(reckv_use_simulated_headers target)
  target_include_directories(${target} BEFORE PRIVATE ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/include)
endfunction()

# Compiles the kernel files among the arguments as C++, in the calling directory.
function(reckv_simulate_kernels)
  list(FILTER ARGN INCLUDE REGEX "\\.cu$")
  # A misaligned load or store traps, as it would on a GPU.
  set(flags -O2 -fno-strict-aliasing -Wno-unknown-pragmas -fno-sanitize=thread
            -fsanitize=alignment -fsanitize-undefined-trap-on-error)
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${flags}")
endfunction()

set(shipped "")
foreach(folder ${PROJECT_SOURCE_DIR}/device/cuda ${PROJECT_SOURCE_DIR}/hstu/backend/cuda)
  get_directory_property(sources DIRECTORY ${folder} RECKV_CUDA_SOURCES)
  list(TRANSFORM sources PREPEND ${folder}/)
  list(APPEND shipped ${sources})
endforeach()

reckv_library(cuda_sim
  SOURCES ${shipped} cublas.cc cuda_execution.cc cuda_memory.cc fiber.cc gpu_memory.cc lanes.cc
          loader.cc machine.cc nccl.cc warp_instructions.cc
  LINK reckv::base absl::function_ref absl::str_format absl::strings
       ${CMAKE_DL_LIBS})
reckv_use_simulated_headers(reckv_cuda_sim)
reckv_simulate_kernels(${shipped})
target_compile_definitions(reckv_cuda_sim PRIVATE
  RECKV_CUDA_LIBRARY_DIR="" dlopen=SimulatedDlopen dlsym=SimulatedDlsym)

# Only the files that do the arithmetic are worth optimising. Sanitizers cannot follow the lanes from
# stack to stack, and would make that arithmetic many times slower.
target_compile_options(reckv_cuda_sim PRIVATE -O0)
set_source_files_properties(cublas.cc fiber.cc gpu_memory.cc lanes.cc warp_instructions.cc
                            PROPERTIES COMPILE_OPTIONS "-O3;-fno-sanitize=all")
