# Assembles each architecture's PTX, and checks what ptxas says of the fused attention kernels.
file(GLOB files ${PTX_DIR}/*.ptx)
if(NOT files)
  message(FATAL_ERROR "${PTX_DIR} has no PTX")
endif()

foreach(file ${files})
  file(STRINGS ${file} target REGEX "^\\.target" LIMIT_COUNT 1)
  string(REGEX MATCH "sm_[0-9a-z]+" target "${target}")
  execute_process(COMMAND ${PTXAS} -v -arch=${target} ${file} -o /dev/null
                  RESULT_VARIABLE result ERROR_VARIABLE log)
  string(REGEX MATCHALL "properties for [^\n]*FusedAttention[^\n]*\n[^\n]*\n[^\n]*" reports "${log}")
  if(NOT result EQUAL 0 OR NOT reports)
    message(FATAL_ERROR "${target}: ptxas did not report the kernels:\n${log}")
  endif()
  foreach(report ${reports})
    # A static_assert bounds their dynamic shared memory, so they must have no other.
    if(NOT report MATCHES " 0 bytes stack frame, 0 bytes spill stores" OR report MATCHES "smem")
      message(SEND_ERROR "${target}: ${report}")
    endif()
  endforeach()
endforeach()
