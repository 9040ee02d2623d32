# find_package(tensorlease) reads this, and gets the target tensorlease::client.

include(CMakeFindDependencyMacro)
find_dependency(Threads)
if(NOT TARGET protobuf::libprotobuf)
  find_dependency(Protobuf)
endif()

include(${CMAKE_CURRENT_LIST_DIR}/tensorlease-targets.cmake)
