add_executable(gemmd-bench-kernels
  batched_library.cc contest.cc device.cu experts.cc family.cc formats.cc large_products.cc main.cc
  narrow_experts.cc passes.cc scales.cc search.cc small_products.cc sweep.cc workbench.cc)
target_link_libraries(gemmd-bench-kernels PRIVATE gemmd_bench_report gemmd_cpu gemmd_cublas_baseline
  gemmd_cuda CUDA::cublas)
gemmd_unity(gemmd-bench-kernels)
install(TARGETS gemmd-bench-kernels RUNTIME DESTINATION bin COMPONENT kit EXCLUDE_FROM_ALL)
