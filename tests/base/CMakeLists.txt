reckv_test(base_test SOURCES float16_test.cc hash_test.cc json_test.cc machine_test.cc)
