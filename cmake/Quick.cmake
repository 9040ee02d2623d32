# A build that is tuned to compile fast: no optimisation, and the libraries' headers are parsed once.

if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  message(FATAL_ERROR "A quick or sanitized build needs Clang: set CMAKE_CXX_COMPILER.")
endif()

# NDEBUG stays, because the headers of protobuf and gRPC must agree with their libraries.
set(CMAKE_CXX_FLAGS_RELEASE "-DNDEBUG -D_GLIBCXX_ASSERTIONS -O0 -gline-tables-only -gdwarf-4")
add_compile_options(-pthread)
# Warnings are for the ordinary build: Clang has some about GCC 12's own library.
set(TENSORLEASE_WERROR OFF)
# ccache passes on whatever uses a precompiled header.
unset(CMAKE_CXX_COMPILER_LAUNCHER)

function(tensorlease_reuse_headers_in directory)
  get_directory_property(targets DIRECTORY ${directory} BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    get_target_property(type ${target} TYPE)
    if(type MATCHES "STATIC_LIBRARY|EXECUTABLE")
      target_precompile_headers(${target} REUSE_FROM tensorlease_headers)
    endif()
  endforeach()
  get_directory_property(subdirectories DIRECTORY ${directory} SUBDIRECTORIES)
  foreach(subdirectory IN LISTS subdirectories)
    tensorlease_reuse_headers_in(${subdirectory})
  endforeach()
endfunction()

function(tensorlease_precompile_headers)
  find_package(fmt REQUIRED)
  file(CONFIGURE OUTPUT headers.cc CONTENT "")
  add_library(tensorlease_headers OBJECT ${PROJECT_BINARY_DIR}/headers.cc)
  target_link_libraries(tensorlease_headers PRIVATE tensorlease_proto fmt::fmt)
  target_precompile_headers(tensorlease_headers PRIVATE
    <absl/functional/any_invocable.h> <algorithm> <chrono> <filesystem> <fmt/format.h> <functional>
    <grpcpp/grpcpp.h> <map> <random> <ranges> <thread> <tl/expected.hpp>
    <tensorlease/v1/tensorlease.pb.h>)
  tensorlease_reuse_headers_in(${PROJECT_SOURCE_DIR}/daemon)
  if(TENSORLEASE_BUILD_TESTS)
    tensorlease_reuse_headers_in(${PROJECT_SOURCE_DIR}/tests/fuzz)
    tensorlease_reuse_headers_in(${PROJECT_SOURCE_DIR}/tests/unit)
  endif()
endfunction()

cmake_language(DEFER CALL tensorlease_precompile_headers)
