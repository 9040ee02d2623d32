# Settings that all of the project's targets share.

include(GNUInstallDirs)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  # -O3 doubles the build time, and a request's time goes to system calls.
  string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
  # Debian's hardening, so that the package can take the ordinary build.
  if(NOT TENSORLEASE_QUICK AND NOT TENSORLEASE_SANITIZE)
    string(APPEND CMAKE_CXX_FLAGS_RELEASE
      " -fstack-protector-strong -U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=2")
  endif()
  add_link_options(LINKER:-z,relro,-z,now)
  # All symbols are bound at the start, so a call into a library needs no detour.
  add_compile_options(-fno-plt)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

  find_program(CCACHE_PROGRAM ccache)
  if(CCACHE_PROGRAM)
    set(CMAKE_C_COMPILER_LAUNCHER ${CCACHE_PROGRAM})
    set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE_PROGRAM})
  endif()
endif()

# Compiles a target as one translation unit. Most of the time goes to the libraries' headers and
# templates, which are then done once.
function(tensorlease_unity target)
  set_target_properties(${target} PROPERTIES
    UNITY_BUILD ${TENSORLEASE_UNITY} UNITY_BUILD_BATCH_SIZE 0)
  # GCC takes the files that a unity file includes for headers.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endfunction()

# Turns on the warnings that our own code, unlike generated code, is held to.
function(tensorlease_warnings target)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
  if(TENSORLEASE_WERROR)
    target_compile_options(${target} PRIVATE -Werror)
  endif()
endfunction()
