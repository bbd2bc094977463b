# A user's project: it sees only the unpacked archive.
cmake_minimum_required(VERSION 3.25)
project(uses_gemmd LANGUAGES CXX)

find_package(gemmd 0.1 REQUIRED COMPONENTS kernels)
add_executable(uses_gemmd main.cc)
target_link_libraries(uses_gemmd PRIVATE gemmd::client gemmd::kernels)
