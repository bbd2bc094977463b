add_executable(gemmd-blas-agent agent_main.cc)
target_link_libraries(gemmd-blas-agent PRIVATE gemmd::client)

add_library(gemmd_blas SHARED agent.cc entry_points.cc offload.cc)
add_dependencies(gemmd_blas gemmd-blas-agent)
set_target_properties(gemmd_blas PROPERTIES LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_libraries(gemmd_blas PRIVATE gemmd_common ${CMAKE_DL_LIBS})
# It brings no library into the program, whose own C++ runtime may be older or newer.
target_link_options(gemmd_blas PRIVATE -pthread -static-libstdc++ -static-libgcc
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:--no-undefined)

install(TARGETS gemmd_blas gemmd-blas-agent LIBRARY DESTINATION lib RUNTIME DESTINATION bin)
