cmake_minimum_required(VERSION 3.25)
project(tensorlease VERSION 0.1.0 LANGUAGES C CXX)

option(TENSORLEASE_BUILD_DAEMON "Build the daemon" ${PROJECT_IS_TOP_LEVEL})
option(TENSORLEASE_BUILD_TESTS "Build the tests, examples and test models" OFF)
option(TENSORLEASE_WERROR "Treat compiler warnings as errors" OFF)

include(cmake/Defaults.cmake)

add_subdirectory(proto)
if(TENSORLEASE_BUILD_DAEMON)
  add_subdirectory(daemon)
endif()
add_subdirectory(client-stubs/cpp)
if(TENSORLEASE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
