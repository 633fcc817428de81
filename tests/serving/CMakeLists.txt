reckv_test(engine_test
           SOURCES engine_test.cc prefetch_test.cc probe_test.cc rollout_test.cc spare_queue_test.cc
                   timings_test.cc
           LINK reckv::engine)
# ThreadSanitizer's operator new cannot be replaced.
if(NOT RECKV_SANITIZE MATCHES thread)
  reckv_test(out_of_memory_test SOURCES out_of_memory_test.cc LINK reckv::engine)
endif()
if(RECKV_BUILD_PROGRAMS)
  reckv_test(paced_test SOURCES paced_engine_test.cc request_queue_test.cc
             LINK reckv::engine reckv::paced)
endif()
if(RECKV_SERVER)
  reckv_test(forget_file_test SOURCES forget_file_test.cc LINK reckv::server)
endif()
