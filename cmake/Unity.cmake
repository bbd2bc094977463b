# Nine tenths of the time to compile or lint a source file goes into the headers of gRPC, protobuf
# and Abseil. So the files of a library are compiled as one, and names that are private to a file
# must differ within its library.
option(GEMMD_UNITY "Compile each library as one file; OFF rebuilds less after a small edit" ON)

function(gemmd_unity target)
  if(NOT TARGET ${target})  # A test, in a build without them.
    return()
  endif()
  set_target_properties(${target} PROPERTIES
    UNITY_BUILD ${GEMMD_UNITY} UNITY_BUILD_BATCH_SIZE 0 UNITY_BUILD_RELOCATABLE ON)
  # GCC takes every included file for a header.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wno-subobject-linkage>)
endfunction()
