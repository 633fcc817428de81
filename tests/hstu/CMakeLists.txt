reckv_test(hstu_test SOURCES model_files_test.cc LINK reckv::hstu)
