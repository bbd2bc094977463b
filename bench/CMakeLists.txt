if(NOT GEMMD_BUILD_TESTS)
  return()
endif()

add_library(gemmd_bench_report STATIC report.cc)
target_link_libraries(gemmd_bench_report PRIVATE nlohmann_json::nlohmann_json)

add_library(gemmd_cublas_baseline STATIC cublas_baseline.cc)
target_link_libraries(gemmd_cublas_baseline PUBLIC gemmd_common CUDA::cublasLt CUDA::cudart)

add_subdirectory(host)
add_subdirectory(kernels)
add_subdirectory(service)

install(PROGRAMS run-bench DESTINATION . COMPONENT kit EXCLUDE_FROM_ALL)
install(CODE "execute_process(COMMAND git describe --always --dirty --abbrev=40 --exclude=*
    WORKING_DIRECTORY \"${PROJECT_SOURCE_DIR}\" OUTPUT_VARIABLE commit ERROR_QUIET)
  file(WRITE \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/COMMIT\" \"\${commit}\")"
  COMPONENT kit EXCLUDE_FROM_ALL)
