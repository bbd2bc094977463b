add_executable(gemmd-demo demo/demo.cc)
target_link_libraries(gemmd-demo PRIVATE gemmd::client)
install(TARGETS gemmd-demo RUNTIME DESTINATION bin COMPONENT kit EXCLUDE_FROM_ALL)
