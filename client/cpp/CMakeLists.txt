# Apart from the library, which hides it, so that tests can ask about hosts without dialing them.
add_library(gemmd_client_addresses STATIC transport/addresses.cc transport/proxy.cc)
target_include_directories(gemmd_client_addresses PRIVATE include)
target_link_libraries(gemmd_client_addresses PRIVATE absl::strings)

# The client library. Its public headers, under include/, need only the standard library.
add_library(gemmd_client SHARED
  client.cc compatibility.cc values.cc
  calls/blocking.cc calls/panels.cc calls/prepared.cc calls/prepared_work.cc
  calls/product_work.cc calls/program_work.cc
  replicas/catalog.cc replicas/fleet.cc replicas/frequent_calls.cc replicas/instance.cc
  replicas/leases.cc replicas/ordering.cc replicas/pipeline.cc replicas/reads.cc replicas/router.cc
  replicas/staging.cc
  transport/connection.cc transport/credentials.cc transport/packing.cc transport/retry.cc
  transport/shared_memory.cc transport/stream.cc transport/thread_pool.cc transport/transfer.cc
  wire/decode.cc wire/encode.cc wire/mirrors.cc wire/ops.cc wire/signature.cc)
gemmd_unity(gemmd_client)
add_library(gemmd::client ALIAS gemmd_client)
set_target_properties(gemmd_client PROPERTIES
  EXPORT_NAME client
  SOVERSION 0.1  # The oldest release whose programs this library still runs.
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_include_directories(gemmd_client PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_compile_options(gemmd_client PRIVATE -fno-semantic-interposition)
target_link_libraries(gemmd_client PUBLIC gemmd_common
  PRIVATE gemmd_client_addresses gemmd_wire absl::flat_hash_map absl::flat_hash_set
    absl::function_ref absl::inlined_vector absl::strings)
target_link_options(gemmd_client PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:--no-undefined)
# The headers use futures, which need the thread library before glibc 2.34.
target_link_options(gemmd_client PUBLIC -pthread)
# Some linkers do not follow the library's own search path to the libraries that it needs.
target_link_options(gemmd_client INTERFACE "LINKER:-rpath-link,$<BUILD_INTERFACE:${CMAKE_LIBRARY_OUTPUT_DIRECTORY}>$<INSTALL_INTERFACE:$<INSTALL_PREFIX>/lib>")
install(TARGETS gemmd_client EXPORT gemmd LIBRARY DESTINATION lib)
install(DIRECTORY include/ DESTINATION include)

# mirrors.cc holds ServerLimits to the number of fields in the API's Limits.
set(service_proto ${PROJECT_SOURCE_DIR}/proto/gemmd/v1/service.proto)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${service_proto})
file(READ ${service_proto} service)
string(REGEX MATCH "message Limits {[^}]*}" limits "${service}")
string(REGEX MATCHALL "\n  [a-z][^\n=]* = [0-9]+" limits_fields "${limits}")
list(LENGTH limits_fields limits_count)
target_compile_definitions(gemmd_client PRIVATE GEMMD_LIMITS_FIELDS=${limits_count})
