find_package(OpenBLAS CONFIG REQUIRED)
find_package(OpenSSL 3 REQUIRED)
find_path(HTTPLIB_INCLUDE_DIR httplib.h REQUIRED)

add_compile_definitions(GEMMD_VERSION="${PROJECT_VERSION}")

# CUDA's headers alone, for the FP16, BF16 and FP8 casts and for NVTX.
add_library(gemmd_cuda_headers INTERFACE)
target_include_directories(gemmd_cuda_headers SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(gemmd_cuda_headers INTERFACE ${CMAKE_DL_LIBS})

# One target for each folder. Links point down this file.
function(gemmd_layer name folder)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "SOURCES;USES")
  list(TRANSFORM arg_SOURCES PREPEND "${folder}")
  add_library(${name} STATIC ${arg_SOURCES})
  target_link_libraries(${name} PUBLIC ${arg_USES})
  gemmd_unity(${name})
endfunction()

# A request is allocated on one thread and freed on another, in many small pieces and a few large
# ones. glibc's allocator makes those threads contend, and faults the large pieces in again each time.
find_library(TCMALLOC tcmalloc_minimal REQUIRED)
add_library(gemmd_allocator INTERFACE)
target_link_libraries(gemmd_allocator INTERFACE ${TCMALLOC})

add_executable(gemmd main.cc)
target_link_libraries(gemmd PRIVATE gemmd_allocator gemmd_server gemmd_cpu gemmd_cuda)
install(TARGETS gemmd RUNTIME DESTINATION bin)
add_executable(gemmd-cpu cpu_main.cc)
target_link_libraries(gemmd-cpu PRIVATE gemmd_allocator gemmd_server gemmd_cpu)

gemmd_layer(gemmd_server ""
  SOURCES config.cc flag_reader.cc server.cc
  USES gemmd_preload gemmd_process gemmd_transport absl::flags absl::flags_parse)
gemmd_layer(gemmd_transport transport/
  SOURCES authenticator.cc gemm_service.cc grpc_wire.cc program_stream.cc rpc_server.cc tls.cc
  USES gemmd_auth gemmd_calls gemmd_health_proto gemmd_wire gRPC::grpc++_reflection)
add_library(gemmd_health_proto STATIC)
target_sources(gemmd_health_proto PRIVATE transport/health.proto)
protobuf_generate(TARGET gemmd_health_proto IMPORT_DIRS ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(gemmd_health_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(gemmd_health_proto PRIVATE -w)
target_link_libraries(gemmd_health_proto PUBLIC protobuf::libprotobuf)
gemmd_layer(gemmd_calls calls/
  SOURCES accounts.cc call.cc failed_writes.cc immediate_calls.cc packed_calls.cc programs.cc
    request_log.cc
  USES gemmd_decode gemmd_metrics gemmd_scheduler OpenSSL::Crypto)
gemmd_layer(gemmd_decode decode/
  SOURCES arguments.cc array_view.cc decode_program.cc decoder.cc geometry.cc inputs.cc
    matrix_wire.cc messages.cc nested_wire.cc numbers_wire.cc operands.cc outputs.cc
    reply_template.cc wire_enums.cc
    ops/add_rms_norm.cc ops/attention.cc ops/convert.cc ops/elementwise.cc ops/gemm.cc
    ops/grouped_gemm.cc ops/indexing.cc ops/normalize.cc ops/quantize.cc ops/reduce.cc
    ops/swizzle.cc ops/top_k.cc
  USES gemmd_buffers gemmd_cuda_headers gemmd_proto absl::str_format)
gemmd_layer(gemmd_auth auth/
  SOURCES pem.cc tokens.cc watched_files.cc
  USES gemmd_program absl::check absl::flat_hash_map absl::log OpenSSL::SSL)
gemmd_layer(gemmd_process process/
  SOURCES logging.cc
  USES absl::flat_hash_map absl::log absl::log_initialize absl::log_sink_registry
    nlohmann_json::nlohmann_json)
gemmd_layer(gemmd_preload preload/
  SOURCES folder.cc inventory.cc model_config.cc preloader.cc scale_fit.cc shards.cc siblings.cc
    weights.cc
  USES gemmd_buffers gemmd_cuda_headers gemmd_files absl::log nlohmann_json::nlohmann_json)
gemmd_layer(gemmd_metrics metrics/
  SOURCES http_server.cc metrics.cc
  USES gemmd_program prometheus-cpp::core absl::synchronization absl::flat_hash_map)
target_include_directories(gemmd_metrics SYSTEM PRIVATE ${HTTPLIB_INCLUDE_DIR})
gemmd_layer(gemmd_scheduler scheduler/
  SOURCES batch_runner.cc fair_queue.cc hazards.cc scheduler.cc
  USES gemmd_batching absl::btree absl::clock_interface absl::flat_hash_map absl::synchronization)
gemmd_layer(gemmd_batching batching/
  SOURCES merger.cc
  USES gemmd_program)
gemmd_layer(gemmd_buffers buffers/
  SOURCES buffer_store.cc shared_memory.cc
  USES gemmd_program absl::btree absl::check absl::clock_interface absl::flat_hash_map
    absl::synchronization)
gemmd_layer(gemmd_cpu backend/cpu/
  SOURCES cpu_backend.cc helper_threads.cc host_memory.cc indexing_ops.cc matrix_ops.cc products.cc
    routing_ops.cc row_ops.cc scale_ops.cc
  USES gemmd_program gemmd_cuda_headers ${OpenBLAS_LIBRARIES})
target_include_directories(gemmd_cpu SYSTEM PRIVATE ${OpenBLAS_INCLUDE_DIRS})
gemmd_layer(gemmd_cuda backend/cuda/
  SOURCES cuda_backend.cc cuda_executable.cc gpu.cc lt_descriptors.cc lt_import.cc lt_library.cc
    memory_pool.cc reserve.cc run/cuda_lane.cc run/graph_recorder.cc run/launcher.cc run/lt_runner.cc
    run/reply_blocks.cc run/staging.cc run/warm_up.cc
  USES gemmd_planner gemmd_probe gemmd_kernels gemmd_cuda_headers absl::check)
gemmd_layer(gemmd_probe backend/cuda/run/
  SOURCES probe.cu
  USES gemmd_common CUDA::cudart)
gemmd_layer(gemmd_planner backend/cuda/plan/
  SOURCES algorithm_tuner.cc gemm_plan.cc grouped_plan.cc library_defects.cc lt_method.cc lt_plan.cc
    lt_shape.cc own_kernels.cc planner.cc row_plans.cc shared_memory_plan.cc weights_plan.cc
  USES gemmd_program gemmd_kernels)
gemmd_layer(gemmd_program program/
  SOURCES arena.cc cost.cc dataflow.cc executable.cc footprint.cc merge_key.cc nested_storage.cc
    ops.cc overlap.cc program.cc tiled_search.cc view.cc
  USES gemmd_base gemmd_common absl::hash absl::inlined_vector)
gemmd_layer(gemmd_base base/
  SOURCES errors.cc
  USES absl::cord absl::flat_hash_map absl::synchronization absl::status absl::status_macros
    absl::statusor absl::strings absl::time)

gemmd_test(server_parts_test
  SOURCES backend/cuda/long_runs_test.cc backend/cuda/plan/algorithm_tuner_test.cc
    backend/cuda/plan/planner_test.cc base/lru_cache_test.cc buffers/buffer_store_test.cc
    program/placement_test.cc scheduler/hazards_test.cc scheduler/scheduler_test.cc
  LIBRARIES gemmd_buffers gemmd_planner gemmd_scheduler)
gemmd_test(server_calls_test
  SOURCES batching/merger_test.cc calls/request_log_test.cc decode/decode_test.cc
  LIBRARIES gemmd_calls gemmd_cpu)
gemmd_unity(server_calls_test)
gemmd_test(server_setup_test
  SOURCES auth/tokens_test.cc config_test.cc flag_reader_test.cc preload/shards_test.cc
    preload/weights_test.cc process/logging_test.cc
  LIBRARIES gemmd_server)
gemmd_unity(server_setup_test)
