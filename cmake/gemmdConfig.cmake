# gemmd::client needs nothing else. gemmd::kernels needs the headers of CUDA 13: ask for it with
# find_package(gemmd COMPONENTS kernels).
include(CMakeFindDependencyMacro)
include(${CMAKE_CURRENT_LIST_DIR}/gemmdTargets.cmake)
get_filename_component(gemmd_lib ${CMAKE_CURRENT_LIST_DIR}/../.. ABSOLUTE)

# The archive brings the runtimes that its libraries were built with. A program must load those
# rather than its own toolchain's, which may be older.
if(EXISTS ${gemmd_lib}/libstdc++.so.6)
  set_property(TARGET gemmd::client gemmd::kernels APPEND PROPERTY
    INTERFACE_LINK_LIBRARIES ${gemmd_lib}/libstdc++.so.6)
endif()
if(kernels IN_LIST gemmd_FIND_COMPONENTS)
  find_dependency(CUDAToolkit 13)
  if(EXISTS ${gemmd_lib}/libcudart.so.13)
    target_include_directories(gemmd::kernels INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
    target_link_libraries(gemmd::kernels INTERFACE ${gemmd_lib}/libcudart.so.13)
  else()
    target_link_libraries(gemmd::kernels INTERFACE CUDA::cudart)
  endif()
endif()
unset(gemmd_lib)
