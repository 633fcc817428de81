# Checks that includes point only down the layers of docs/internals/architecture.md:
#   cmake -DSOURCE_DIR=<checkout> -P tests/includes.cmake
cmake_minimum_required(VERSION 3.25)

# The parts of each folder, from the bottom up. A part is a subfolder, a file's name without its
# extension, or "." for the folder's other files. Parts joined by "+" may not include each other.
set(order include base storage device runtime hstu serving python examples cli benchmarks tests)
set(order/base . config)
set(order/storage io . redis+ssd)
set(order/device . cpu+cuda device_choice)
set(order/runtime index plan . tiers transfer step cache_state grant+maintenance+prefetch cache_core
    step_state kv_cache+staged_forget)
set(order/runtime/tiers . remote+ssd tiers former_blocks)
set(order/hstu weights backend input output run .)
set(order/hstu/weights . files)
set(order/hstu/backend . cpu+cuda backend_choice)
set(order/hstu/backend/cuda kernels activations attention .)
set(order/serving queue job spare . server)
set(order/serving/server memory_budget+periodic_task+protocol erasure repository monitoring .
    grpc+http)
set(order/cli . commands forget+serve)
set(order/benchmarks common+logs+paced+scratch workload settings scenarios replay+sizing server report .+micro)

# These includes point up, and each closes a cycle. Remove them when you can, and add none.
set(cycles
    "hstu/weights/weights.h hstu/weights/files/weights_file.h")

# Ordinary callers of the cache, which see only its public headers.
set(cache_callers "^(hstu|serving|python|examples|cli)/")

# Sets `part` to the part of `folder` that holds `path`, and `height` to its place in the order.
function(find_part folder path part height)
  string(REGEX MATCH "^${folder}/([^/.]+)(.)" ignored "/${path}")
  set(name ${CMAKE_MATCH_1})
  set(after ${CMAKE_MATCH_2})
  string(REPLACE "+" ";" names "${order${folder}}")
  if(after STREQUAL "." AND NOT name IN_LIST names)
    set(name .)
  endif()
  set(${part} ${name} PARENT_SCOPE)
  set(${height} "" PARENT_SCOPE)
  foreach(level IN LISTS order${folder})
    string(FIND "+${level}+" "+${name}+" at)
    if(at GREATER -1)
      list(FIND order${folder} ${level} index)
      set(${height} ${index} PARENT_SCOPE)
    endif()
  endforeach()
endfunction()

# Descends to the folder in which the two files part ways, and compares them there.
function(check_include file included)
  set(folder "")
  while(TRUE)
    find_part("${folder}" ${file} from from_height)
    find_part("${folder}" ${included} to to_height)
    if(NOT from STREQUAL to)
      break()
    elseif(NOT "/${file}" MATCHES "^${folder}/${from}/" OR from STREQUAL ".")
      return()
    endif()
    string(APPEND folder /${from})
  endwhile()
  if(from_height STREQUAL "" OR to_height STREQUAL "")
    message(SEND_ERROR "${file} includes ${included}; place `${from}` and `${to}` in order${folder}")
  elseif(NOT to_height LESS from_height)
    message(SEND_ERROR "${file} includes ${included}, but `${to}` is not below `${from}` in "
                       "order${folder}; move what both need to a lower part")
  endif()
endfunction()

list(JOIN order "|" top_folders)
list(TRANSFORM order REPLACE "(.+)" "${SOURCE_DIR}/\\1/*" OUTPUT_VARIABLE patterns)
file(GLOB_RECURSE files RELATIVE ${SOURCE_DIR} ${patterns})
list(FILTER files INCLUDE REGEX "\\.(h|cc|cu|cuh)$")
list(FILTER files EXCLUDE REGEX "^tests/")
if(NOT files)
  message(FATAL_ERROR "SOURCE_DIR is \"${SOURCE_DIR}\", which has no sources; name the checkout")
endif()

foreach(file IN LISTS files)
  file(STRINGS ${SOURCE_DIR}/${file} lines
       REGEX "^ *# *include *[\"<](\\.\\.|${top_folders})/|CacheCore")
  # The headers in cli/include/cli/ are included as if they lay in cli/.
  string(REPLACE cli/include/cli/ cli/ file ${file})
  foreach(line IN LISTS lines)
    if(file MATCHES "${cache_callers}" AND line MATCHES "[\"<]runtime/|CacheCore")
      message(SEND_ERROR "${file} has `${line}`; use a public header")
    elseif(line MATCHES "include *[\"<]\\.\\./")
      message(SEND_ERROR "${file} has `${line}`; give the path from the top of the checkout")
    elseif(line MATCHES "# *include *[\"<]([^\">]+)")
      if(NOT "${file} ${CMAKE_MATCH_1}" IN_LIST cycles)
        check_include(${file} ${CMAKE_MATCH_1})
      endif()
    endif()
  endforeach()
endforeach()
