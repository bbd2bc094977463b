# The load generator behind `gemmctl load` and the service benchmarks.
add_library(gemmd_load STATIC engine.cc products.cc workload.cc)
gemmd_unity(gemmd_load)
target_link_libraries(gemmd_load PUBLIC gemmd::client)
