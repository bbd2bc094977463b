if(NOT GEMMD_BUILD_TESTS)
  return()
endif()

# Runs gemmd as a subprocess, for every test and benchmark that needs a server.
add_library(gemmd_test_server STATIC support/server_process.cc)
target_link_libraries(gemmd_test_server
  PUBLIC absl::statusor absl::synchronization absl::time PRIVATE absl::cleanup absl::strings)
