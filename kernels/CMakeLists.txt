# A CUDA library of plain launch functions, usable without the server.
add_library(gemmd_kernels SHARED
  device/grid.cu
  elementwise/convert.cu elementwise/copy_rows.cu elementwise/elementwise.cu
  elementwise/epilogue.cu elementwise/rearrange.cu
  gemm/general.cu gemm/mixed.cu gemm/mixed_groups.cu gemm/tensor_maps.cc gemm/tiny.cu
  gemm/tiny_spans.cu gemm/tiny_staged.cu gemm/tiny_tensor_cores.cu
  indexing/indexing.cu
  quantize/contiguous.cu quantize/lines.cu quantize/quantize.cu
  routing/combine.cu routing/gather_rows.cu routing/route.cu
  rowwise/add_rms_norm.cu rowwise/normalize.cu rowwise/reduce.cu
  scales/swizzle.cu scales/swizzle_group.cu search/top_k.cu
  $<TARGET_OBJECTS:gemmd_hopper_kernels>)
set_target_properties(gemmd_kernels PROPERTIES EXPORT_NAME kernels)
target_include_directories(gemmd_kernels PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(gemmd_kernels PUBLIC gemmd_common $<BUILD_INTERFACE:CUDA::cudart>)
install(TARGETS gemmd_kernels EXPORT gemmd LIBRARY DESTINATION lib)
install(DIRECTORY include/ DESTINATION include)

# These exist only for Hopper, whatever the other kernels are built for.
find_package(NvidiaCutlass CONFIG REQUIRED)
add_library(gemmd_hopper_kernels OBJECT gemm/few_rows.cu gemm/grouped.cu gemm/split.cu
  gemm/weights/join.cu gemm/weights/multiply.cu gemm/weights/pack.cu gemm/weights/weights.cu
  search/cut.cu search/screen.cu search/search.cu)
set_target_properties(gemmd_hopper_kernels PROPERTIES CUDA_ARCHITECTURES 90a-real)
target_include_directories(gemmd_hopper_kernels PRIVATE include)
target_link_libraries(gemmd_hopper_kernels PRIVATE gemmd_common nvidia::cutlass::cutlass)

add_subdirectory(tests)
