reckv_library(storage
  SOURCES arena.cc
  LINK reckv::base absl::str_format)
