# Programs with sanitizers, built only on request (see ../checks.mk). Each takes instrumented copies
# of the sources under test, and the rest of its code from the ordinary build. They are compiled by
# clang, because only it has the coverage that libFuzzer follows.
set(with_clang ${CMAKE_CURRENT_SOURCE_DIR}/with-clang ${GEMMD_CLANG})
cmake_path(GET CMAKE_CXX_COMPILER PARENT_PATH toolchain_bin)
set(asan -fsanitize=address,undefined -fno-sanitize-recover=all)
# with-clang hides the sanitizer from headers, but shared_ptr has a shortcut that it would report.
set(tsan -fsanitize=thread -D_GLIBCXX_TSAN=1)

function(gemmd_instrument target)
  set_target_properties(${target} PROPERTIES EXCLUDE_FROM_ALL ON
    BUILD_RPATH "${toolchain_bin}/../lib"
    CXX_COMPILER_LAUNCHER "${with_clang}" CXX_LINKER_LAUNCHER "${with_clang}")
  target_compile_options(${target} PRIVATE -O0 -g1 ${ARGN})
  target_link_options(${target} PRIVATE ${ARGN})
endfunction()

# gemmd_copy(NAME OF TARGET... [MATCHING REGEX] WITH FLAG...)
# Objects that a program links in place of those sources of those targets. A library that is
# compiled as one file can only be replaced whole.
function(gemmd_copy name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" MATCHING "OF;WITH")
  add_library(${name} OBJECT)
  foreach(original IN LISTS arg_OF)
    get_target_property(folder ${original} SOURCE_DIR)
    get_target_property(sources ${original} SOURCES)
    get_target_property(libraries ${original} LINK_LIBRARIES)
    list(FILTER sources INCLUDE REGEX "${arg_MATCHING}.*\\.cc$")
    list(TRANSFORM sources PREPEND ${folder}/)
    target_sources(${name} PRIVATE ${sources})
    get_target_property(unity ${original} UNITY_BUILD)
    if(unity)
      set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${original})
    endif()
    target_link_libraries(${name} PUBLIC ${libraries})
    target_include_directories(${name} PRIVATE
      $<TARGET_PROPERTY:${original},INCLUDE_DIRECTORIES>)
  endforeach()
  # Or clang-tidy would check each source once more.
  set_target_properties(${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF
    UNITY_BUILD ON UNITY_BUILD_MODE GROUP UNITY_BUILD_RELOCATABLE ON)
  gemmd_instrument(${name} ${arg_WITH})
endfunction()

set(covered ${asan} -fsanitize=fuzzer-no-link)
gemmd_copy(asan_programs OF gemmd_base gemmd_buffers gemmd_planner gemmd_program WITH ${covered})
gemmd_copy(asan_decoders OF gemmd_decode WITH ${covered})
gemmd_copy(asan_cpu OF gemmd_cpu WITH ${asan})
gemmd_copy(asan_scheduler OF gemmd_batching gemmd_scheduler WITH ${asan})
gemmd_copy(asan_wire OF gemmd_wire WITH ${asan})
gemmd_copy(asan_parsers OF gemmd_auth gemmd_files gemmd_preload WITH ${covered} -O1)

add_executable(gemmd-asan $<TARGET_OBJECTS:gemmd-planned>)
target_link_libraries(gemmd-asan PRIVATE
  asan_cpu asan_decoders asan_programs asan_scheduler asan_wire gemmd_server)
gemmd_instrument(gemmd-asan ${asan})

get_target_property(parts_libraries server_parts_test LINK_LIBRARIES)
add_executable(server_parts_asan $<TARGET_OBJECTS:asan_programs> $<TARGET_OBJECTS:asan_scheduler>
  $<TARGET_OBJECTS:server_parts_test>)
target_link_libraries(server_parts_asan PRIVATE ${parts_libraries})
gemmd_instrument(server_parts_asan ${asan})

gemmd_copy(tsan_parts OF gemmd_buffers gemmd_scheduler server_parts_test
  MATCHING "(buffers|scheduler)/" WITH ${tsan})
add_executable(server_parts_tsan polling_mutex.cc)
target_link_libraries(server_parts_tsan PRIVATE tsan_parts)
gemmd_instrument(server_parts_tsan ${tsan})

gemmd_copy(tsan_wire OF gemmd_wire WITH ${tsan})
add_executable(gemmd-tsan polling_mutex.cc $<TARGET_OBJECTS:gemmd-planned>)
target_link_libraries(gemmd-tsan PRIVATE tsan_wire gemmd_cpu gemmd_planner gemmd_server)
gemmd_instrument(gemmd-tsan ${tsan})

add_subdirectory(../fuzz fuzz)
