add_executable(gemmctl arrays.cc buffers.cc compute.cc info.cc load.cc main.cc session.cc text.cc)
gemmd_unity(gemmctl)
target_compile_definitions(gemmctl PRIVATE GEMMD_VERSION="${PROJECT_VERSION}")
# Nothing here is hot, and CLI11 and JSON are slow to optimize.
target_compile_options(gemmctl PRIVATE -Og)
target_link_libraries(gemmctl PRIVATE
  gemmd_files gemmd_load CLI11::CLI11 nlohmann_json::nlohmann_json)
install(TARGETS gemmctl RUNTIME DESTINATION bin)
