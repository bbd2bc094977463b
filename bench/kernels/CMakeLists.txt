add_executable(gemmd-bench-kernels device.cu gemm.cc main.cc scales.cc workbench.cc)
target_link_libraries(gemmd-bench-kernels PRIVATE gemmd_bench_report gemmd_cublas_baseline gemmd_cuda)
install(TARGETS gemmd-bench-kernels RUNTIME DESTINATION bin COMPONENT kit EXCLUDE_FROM_ALL)
