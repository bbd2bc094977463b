# What clients, server and kernels all know. The headers under include/ are public.
add_library(gemmd_common INTERFACE)
set_target_properties(gemmd_common PROPERTIES EXPORT_NAME common)
target_include_directories(gemmd_common INTERFACE
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_compile_features(gemmd_common INTERFACE cxx_std_20)
install(TARGETS gemmd_common EXPORT gemmd)
install(DIRECTORY include/ DESTINATION include)

# The sockets, gRPC settings and error encoding that both ends of a connection share.
add_library(gemmd_wire STATIC
  wire/attendant.cc wire/error_details.cc wire/event_engine.cc wire/listener.cc wire/poller.cc
  wire/socket.cc)
target_link_libraries(gemmd_wire PUBLIC gemmd_proto absl::check absl::flat_hash_map)
gemmd_unity(gemmd_wire)
