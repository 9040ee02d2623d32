option(TENSORLEASE_INSTALL_CLIENT "Install the C++ client" ${PROJECT_IS_TOP_LEVEL})

find_package(Threads REQUIRED)

add_library(tensorlease_client STATIC
  src/attach.cc src/call_limit.cc src/call_sockets.cc src/client.cc src/connection.cc
  src/connection_deadlines.cc src/deadline.cc src/extent.cc src/fork.cc src/frames.cc src/future.cc
  src/gpu.cc src/io.cc src/lease_allocator.cc src/lease_cache.cc src/lease_plan.cc src/messages.cc
  src/model.cc src/packing.cc src/pending_request.cc src/pin_table.cc src/lease_plans.cc
  src/private_copy.cc src/raw_lease.cc src/region.cc src/reply.cc src/request_builder.cc
  src/ring.cc src/scratch_leases.cc src/sequence.cc src/sequence_progress.cc src/session.cc
  src/session_keeper.cc src/settle.cc src/socket.cc src/tensor.cc src/tensor_state.cc src/wire.cc)
target_compile_features(tensorlease_client PUBLIC cxx_std_20)
target_include_directories(tensorlease_client
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(tensorlease_client PRIVATE tensorlease_proto Threads::Threads ${CMAKE_DL_LIBS})
tensorlease_warnings(tensorlease_client)
add_library(tensorlease::client ALIAS tensorlease_client)
# As one translation unit it reads protobuf's headers once, which is most of the build time.
set_target_properties(tensorlease_client PROPERTIES
  POSITION_INDEPENDENT_CODE ON UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

if(TENSORLEASE_INSTALL_CLIENT)
  include(cmake/Install.cmake)
endif()

if(TENSORLEASE_BUILD_TESTS)
  add_subdirectory(examples)
endif()
