# gemmd::client needs nothing else. gemmd::kernels needs the headers and runtime of CUDA 13: ask
# for it with find_package(gemmd COMPONENTS kernels).
include(CMakeFindDependencyMacro)
include(${CMAKE_CURRENT_LIST_DIR}/gemmdTargets.cmake)

if(kernels IN_LIST gemmd_FIND_COMPONENTS)
  find_dependency(CUDAToolkit 13)
  set_property(TARGET gemmd::kernels APPEND PROPERTY INTERFACE_LINK_LIBRARIES CUDA::cudart)
endif()

# The archive brings the C++ runtime that its libraries were built with. A program must load that
# one rather than its own compiler's, which may be older.
set(gemmd_runtime ${CMAKE_CURRENT_LIST_DIR}/../../libstdc++.so.6)
if(EXISTS ${gemmd_runtime})
  get_filename_component(gemmd_runtime ${gemmd_runtime} ABSOLUTE)
  set_property(TARGET gemmd::client gemmd::kernels APPEND PROPERTY
    INTERFACE_LINK_LIBRARIES ${gemmd_runtime})
endif()
unset(gemmd_runtime)
