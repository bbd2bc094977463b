if(NOT GEMMD_BUILD_TESTS)
  return()
endif()

# Runs gemmd as a subprocess, for every test and benchmark that needs a server.
add_library(gemmd_test_server STATIC support/server_process.cc)
target_link_libraries(gemmd_test_server
  PUBLIC absl::statusor absl::synchronization absl::time PRIVATE absl::cleanup absl::strings)

add_library(gemmd_test_mutation STATIC support/mutation.cc)
target_link_libraries(gemmd_test_mutation PUBLIC protobuf::libprotobuf)

# The reference arithmetic and the fixture. Nothing here links the server's code.
add_library(gemmd_test_support STATIC
  reference/arrays.cc reference/dense.cc reference/experts.cc reference/functions.cc
  reference/numbers.cc reference/product.cc reference/scales.cc
  support/any_op.cc support/client.cc support/gemm_case.cc support/grouped_case.cc
  support/random_cases.cc support/rehearsal.cc support/server_test.cc support/storage.cc)
gemmd_unity(gemmd_test_support)
# Quantizing is specified rounding by rounding, so the reference must not fuse any.
target_compile_options(gemmd_test_support PRIVATE -ffp-contract=off)
target_link_libraries(gemmd_test_support
  PUBLIC gemmd_proto gemmd_test_server absl::strings GTest::gtest PRIVATE absl::str_format)

gemmd_test(conformance_test
  SOURCES conformance/bad_requests/fixture.cc conformance/bad_requests/matrices_test.cc
    conformance/bad_requests/ops_test.cc conformance/bad_requests/products_test.cc
    conformance/batched_gemm_test.cc
    conformance/edge_cases_test.cc conformance/gemm_test.cc conformance/grouped_gemm_test.cc
    conformance/layouts_test.cc conformance/own_kernels_test.cc conformance/random_requests_test.cc
    conformance/attention_test.cc conformance/functions_test.cc conformance/indexing_test.cc
    conformance/lines_test.cc conformance/tuning_test.cc conformance/views_test.cc
    conformance/ops_test.cc conformance/program_test.cc conformance/quantize_test.cc
    conformance/quantized_gemm_test.cc conformance/reference_test.cc
    conformance/scale_functions_test.cc
  LIBRARIES gemmd_test_mutation gemmd_test_support nlohmann_json::nlohmann_json)
gemmd_unity(conformance_test)

find_package(OpenSSL 3 REQUIRED)
gemmd_test(serving_test
  SOURCES serving/batching_test.cc serving/buffers_test.cc serving/certificates.cc
    serving/connections_test.cc serving/faults_test.cc serving/limits_test.cc
    serving/operations_test.cc serving/preload_test.cc serving/prepared_test.cc
    serving/names_test.cc serving/neighbours_test.cc serving/process_test.cc
    serving/shared_memory_test.cc serving/stream_test.cc serving/tenants_test.cc serving/tls_test.cc
  LIBRARIES gemmd_test_support nlohmann_json::nlohmann_json OpenSSL::Crypto)
gemmd_unity(serving_test)

# A server whose device fails on request.
add_executable(gemmd-faulty faulty/main.cc)
target_link_libraries(gemmd-faulty PRIVATE gemmd_server gemmd_cpu gemmd_cuda)
add_dependencies(serving_test gemmd-faulty)
install(TARGETS gemmd-faulty RUNTIME DESTINATION bin COMPONENT kit EXCLUDE_FROM_ALL)

gemmd_test(soak_test SOURCES soak/soak_test.cc soak/traffic.cc
  LIBRARIES gemmd_test_support CUDA::cudart)

gemmd_test(exactness_test
  SOURCES exactness/checker.cu exactness/exactness_test.cc exactness/problems.cc
  LIBRARIES gemmd_cuda absl::check)
target_compile_options(exactness_test PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda>)

# The conformance suite with Hopper's plans on the CPU, and with Ampere's on both backends.
add_executable(gemmd-planned planned/main.cc)
target_link_libraries(gemmd-planned PRIVATE gemmd_server gemmd_cpu gemmd_planner)
add_test(NAME conformance_test.planned COMMAND conformance_test --gtest_filter=*cpu*
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
set_tests_properties(conformance_test.planned PROPERTIES
  ENVIRONMENT GEMMD_TEST_SERVER=$<TARGET_FILE:gemmd-planned>)

add_executable(gemmd-as-ampere planned/ampere_main.cc)
target_link_libraries(gemmd-as-ampere PRIVATE gemmd_server gemmd_cpu gemmd_cuda)
install(TARGETS gemmd-as-ampere RUNTIME DESTINATION bin COMPONENT kit EXCLUDE_FROM_ALL)
add_test(NAME conformance_test.ampere COMMAND conformance_test
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
set_tests_properties(conformance_test.ampere PROPERTIES
  ENVIRONMENT GEMMD_TEST_SERVER=$<TARGET_FILE:gemmd-as-ampere>)

# And with its programs in the cache, and prepared.
foreach(path REHEARSALS PREPARED)
  string(TOLOWER conformance_test.${path} name)
  add_test(NAME ${name} COMMAND conformance_test --gtest_filter=*cpu*
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT GEMMD_TEST_${path}=1)
endforeach()

find_program(GEMMD_CLANG NAMES clang++-22 clang++)
if(GEMMD_CLANG AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  add_subdirectory(sanitizers)
endif()
