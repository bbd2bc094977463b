add_executable(gemmd-bench-host main.cc overhead.cc stages.cc)
target_link_libraries(gemmd-bench-host PRIVATE
  gemmd_allocator gemmd_bench_report gemmd_cpu gemmd_cuda gemmd_transport)
gemmd_unity(gemmd-bench-host)
install(TARGETS gemmd-bench-host RUNTIME DESTINATION bin COMPONENT kit EXCLUDE_FROM_ALL)
