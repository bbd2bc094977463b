if(NOT GEMMD_BUILD_TESTS)
  return()
endif()

add_library(gemmd_bench_report STATIC report.cc)
target_link_libraries(gemmd_bench_report PRIVATE nlohmann_json::nlohmann_json)

add_library(gemmd_cublas_baseline STATIC cublas_baseline.cc)
target_link_libraries(gemmd_cublas_baseline PUBLIC gemmd_common CUDA::cublasLt CUDA::cudart_static)
