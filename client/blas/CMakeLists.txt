add_library(gemmd_blas_remote MODULE remote.cc)
target_link_libraries(gemmd_blas_remote PRIVATE gemmd::client)

# It links the C++ runtime, so that the process gets ours and not an older one that the client could
# not load beside.
add_library(gemmd_blas SHARED entry_points.cc offload.cc)
add_dependencies(gemmd_blas gemmd_blas_remote)
set_target_properties(gemmd_blas PROPERTIES LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_libraries(gemmd_blas PRIVATE gemmd_common ${CMAKE_DL_LIBS})
target_link_options(gemmd_blas PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:--no-undefined)

install(TARGETS gemmd_blas gemmd_blas_remote LIBRARY DESTINATION lib)
