macro(reckv_find_nanobind)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
endmacro()

# Puts the extension <target> among links to the package's sources, so that with the current build
# folder on PYTHONPATH, an edit needs no install.
function(reckv_link_python_sources target)
  set(sources ${PROJECT_SOURCE_DIR}/python/reckv)
  set(package ${CMAKE_CURRENT_BINARY_DIR}/reckv)
  set_target_properties(${target} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
  file(MAKE_DIRECTORY ${package})
  file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${sources} ${sources}/*)
  list(REMOVE_ITEM entries __pycache__)
  foreach(entry IN LISTS entries)
    file(CREATE_LINK ${sources}/${entry} ${package}/${entry} SYMBOLIC)
  endforeach()
endfunction()

reckv_find_nanobind()
nanobind_add_module(_native NB_SUPPRESS_WARNINGS
  src/cache.cc src/calls.cc src/engine.cc src/model.cc src/module.cc src/stack.cc src/step.cc)
reckv_configure(_native)
target_include_directories(_native PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_definitions(_native PRIVATE RECKV_VERSION="${PROJECT_VERSION}")
target_link_libraries(_native PRIVATE reckv::engine reckv::hstu reckv::runtime absl::base)
# The process may hold another Abseil or CUDA runtime, such as PyTorch's. Keep ours to ourselves.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
if(RECKV_CUDA)
  target_sources(_native PRIVATE src/gpu.cc)
  target_link_libraries(_native PRIVATE CUDA::cudart_static absl::str_format)
else()
  target_sources(_native PRIVATE src/without_gpu.cc)
endif()
# The tests replace these with calls to the simulator.
set_source_files_properties(src/gpu.cc src/without_gpu.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

if(SKBUILD)
  install(TARGETS _native DESTINATION reckv COMPONENT python)
  install(TARGETS reckv reckv-forget flexkv_bench DESTINATION ${SKBUILD_SCRIPTS_DIR}
          COMPONENT python)
  if(RECKV_SERVER)
    install(TARGETS reckv-serve DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python)
  endif()
else()
  reckv_link_python_sources(_native)
endif()
