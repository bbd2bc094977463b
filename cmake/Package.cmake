# The installed CMake package: find_package(gemmd) gives gemmd::client and gemmd::kernels.
include(CMakePackageConfigHelpers)
install(EXPORT gemmd NAMESPACE gemmd:: FILE gemmdTargets.cmake DESTINATION lib/cmake/gemmd)
write_basic_package_version_file(gemmdConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/gemmdConfig.cmake ${PROJECT_BINARY_DIR}/gemmdConfigVersion.cmake
  DESTINATION lib/cmake/gemmd)
