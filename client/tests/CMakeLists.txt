if(NOT GEMMD_BUILD_TESTS)
  return()
endif()

find_package(OpenBLAS CONFIG REQUIRED)
add_executable(gemmd-blas-program blas_program.cc)
target_include_directories(gemmd-blas-program SYSTEM PRIVATE ${OpenBLAS_INCLUDE_DIRS})
target_link_libraries(gemmd-blas-program PRIVATE ${OpenBLAS_LIBRARIES})
install(TARGETS gemmd-blas-program RUNTIME DESTINATION bin COMPONENT kit EXCLUDE_FROM_ALL)

gemmd_test(client_test
  SOURCES arrays_test.cc async_test.cc blas_test.cc bulk_test.cc calls_test.cc fixture.cc
    forwarder.cc gemmctl_test.cc names_test.cc operating_test.cc prepared_test.cc relay.cc
    replicas_test.cc security_test.cc server_info_test.cc
  LIBRARIES gemmd_client_addresses gemmd_files gemmd_load gemmd_proto gemmd_test_server
    nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
gemmd_unity(client_test)
add_dependencies(client_test gemmctl gemmd_blas gemmd-blas-program)
