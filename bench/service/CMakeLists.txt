set(echo ${CMAKE_CURRENT_BINARY_DIR}/echo)
add_custom_command(OUTPUT ${echo}.pb.cc ${echo}.pb.h ${echo}.grpc.pb.cc ${echo}.grpc.pb.h
  COMMAND protobuf::protoc -I . --cpp_out=${CMAKE_CURRENT_BINARY_DIR}
    --grpc_out=${CMAKE_CURRENT_BINARY_DIR}
    --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> echo.proto
  DEPENDS echo.proto
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  COMMENT "Generating the echo stubs" VERBATIM)
add_library(gemmd_echo_proto STATIC ${echo}.pb.cc ${echo}.grpc.pb.cc)
target_include_directories(gemmd_echo_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(gemmd_echo_proto PRIVATE -w)
target_link_libraries(gemmd_echo_proto PUBLIC gRPC::grpc++ protobuf::libprotobuf)

add_executable(gemmd-echo echo_server.cc)
target_link_libraries(gemmd-echo PRIVATE gemmd_allocator gemmd_echo_proto)

find_package(OpenSSL 3 REQUIRED)
add_executable(gemmd-bench-service
  calls.cc chain.cc chain_add.cu echo.cc in_process.cc main.cc overload.cc bench_fixture.cc transfers.cc
  ${PROJECT_SOURCE_DIR}/tests/serving/certificates.cc)
target_link_libraries(gemmd-bench-service PRIVATE
  gemmd_bench_report gemmd_cublas_baseline gemmd_echo_proto gemmd_load gemmd_proto
  gemmd_test_server nlohmann_json::nlohmann_json OpenSSL::Crypto)

install(TARGETS gemmd-echo gemmd-bench-service
  RUNTIME DESTINATION bin COMPONENT kit EXCLUDE_FROM_ALL)
