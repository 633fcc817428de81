reckv_test(base_test SOURCES float16_test.cc)
