# libFuzzer programs. ../sanitizers has the instrumented code that they run.
function(gemmd_fuzzer name)
  add_executable(${name}_fuzzer ${name}_fuzzer.cc)
  target_link_libraries(${name}_fuzzer PRIVATE ${ARGN} absl::check)
  gemmd_instrument(${name}_fuzzer ${asan} -fsanitize=fuzzer)
endfunction()

gemmd_fuzzer(npy asan_parsers)
gemmd_fuzzer(safetensors asan_parsers)
gemmd_fuzzer(tokens asan_parsers)
gemmd_fuzzer(request asan_cpu asan_decoders asan_programs gemmd_test_mutation gemmd_transport
  absl::log_globals)
