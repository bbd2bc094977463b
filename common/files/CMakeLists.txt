# Tensor files.
add_library(gemmd_files STATIC npy.cc safetensors.cc tensor_file.cc)
target_link_libraries(gemmd_files PUBLIC gemmd_common PRIVATE nlohmann_json::nlohmann_json)

gemmd_test(files_test SOURCES files_test.cc LIBRARIES gemmd_files)
