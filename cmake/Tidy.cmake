# The `tidy` target runs clang-tidy on every C++ source of ours. A file is
# checked again only when its object file or the configuration has changed.
# clang-tidy cannot parse CUDA 13, so .cu files have nvcc's warnings instead.
find_program(CLANG_TIDY clang-tidy)
if(NOT CLANG_TIDY)
  return()
endif()

# clang has to be told where the compiler keeps its standard library.
set(tidy_includes ${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES})
list(FILTER tidy_includes EXCLUDE REGEX "/lib/gcc/[^/]+/[^/]+/include(-fixed)?$")
list(TRANSFORM tidy_includes PREPEND --extra-arg=-isystem)

function(gemmd_add_tidy_stamps directory)
  get_property(targets DIRECTORY ${directory} PROPERTY BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    get_target_property(sources ${target} SOURCES)
    get_target_property(binary_dir ${target} BINARY_DIR)
    list(FILTER sources INCLUDE REGEX "^[^/].*\\.cc$")
    set(objects ${binary_dir}/CMakeFiles/${target}.dir)
    set(folder ${directory})
    get_target_property(unity ${target} UNITY_BUILD)
    if(unity AND sources)
      set(folder ${objects})
      set(sources Unity/unity_0_cxx.cxx)
    endif()
    foreach(source IN LISTS sources)
      set(object ${objects}/${source}.o)
      add_custom_command(OUTPUT ${object}.tidy
        COMMAND ${CLANG_TIDY} --quiet -p ${PROJECT_BINARY_DIR} ${tidy_includes}
          --config-file=${PROJECT_SOURCE_DIR}/.clang-tidy
          --extra-arg=-Wno-unknown-warning-option ${folder}/${source}
        COMMAND ${CMAKE_COMMAND} -E touch ${object}.tidy
        DEPENDS ${object} ${PROJECT_SOURCE_DIR}/.clang-tidy
        COMMENT "clang-tidy ${target}: ${source}" VERBATIM)
      set_property(GLOBAL APPEND PROPERTY GEMMD_TIDY_STAMPS ${object}.tidy)
    endforeach()
  endforeach()
  get_property(children DIRECTORY ${directory} PROPERTY SUBDIRECTORIES)
  foreach(child IN LISTS children)
    gemmd_add_tidy_stamps(${child})
  endforeach()
endfunction()

gemmd_add_tidy_stamps(${PROJECT_SOURCE_DIR})
get_property(stamps GLOBAL PROPERTY GEMMD_TIDY_STAMPS)
add_custom_target(tidy DEPENDS ${stamps})
