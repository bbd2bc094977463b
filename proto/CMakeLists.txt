# Shared, so that a process holds one copy of the descriptors.
set(generated_dir ${CMAKE_CURRENT_BINARY_DIR})
set(protos
  gemmd/v1/array gemmd/v1/buffer gemmd/v1/call gemmd/v1/gemm gemmd/v1/matrix gemmd/v1/prepared
  gemmd/v1/program gemmd/v1/service gemmd/v1/swizzle gemmd/wire/v1/status)
list(TRANSFORM protos APPEND .proto OUTPUT_VARIABLE inputs)
list(APPEND protos gemmd/v1/service.grpc)
list(TRANSFORM protos PREPEND ${generated_dir}/)
list(TRANSFORM protos APPEND .pb.cc OUTPUT_VARIABLE sources)
list(TRANSFORM protos APPEND .pb.h OUTPUT_VARIABLE headers)

add_custom_command(OUTPUT ${sources} ${headers}
  COMMAND protobuf::protoc -I . --cpp_out=${generated_dir} ${inputs}
  COMMAND protobuf::protoc -I . --grpc_out=${generated_dir}
    --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> gemmd/v1/service.proto
  DEPENDS ${inputs}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  COMMENT "Generating the gRPC stubs" VERBATIM)

add_library(gemmd_proto SHARED ${sources})
target_include_directories(gemmd_proto SYSTEM PUBLIC ${generated_dir})
target_compile_options(gemmd_proto PRIVATE -w -fno-semantic-interposition)
target_link_libraries(gemmd_proto PUBLIC gRPC::grpc++ protobuf::libprotobuf)
install(TARGETS gemmd_proto LIBRARY DESTINATION lib)
