find_package(Threads REQUIRED)

add_library(tensorlease_client STATIC
  src/attach.cc src/blueprint.cc src/catalogue.cc src/client.cc src/direct.cc src/draft.cc
  src/flight.cc src/fork.cc src/frames.cc src/future.cc src/gpu.cc src/io.cc src/lane.cc
  src/leases.cc src/ledger.cc src/messages.cc src/model.cc src/pool.cc src/raw_lease.cc
  src/region.cc src/reply.cc src/ring.cc src/sequence.cc src/session.cc src/socket.cc src/stage.cc
  src/tensor.cc src/tensor_state.cc src/wire.cc)
add_library(tensorlease::client ALIAS tensorlease_client)
target_compile_features(tensorlease_client PUBLIC cxx_std_20)
target_include_directories(tensorlease_client
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(tensorlease_client PRIVATE tensorlease_proto Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(tensorlease_client PROPERTIES POSITION_INDEPENDENT_CODE ON)
tensorlease_warnings(tensorlease_client)

if(TENSORLEASE_BUILD_TESTS)
  add_subdirectory(examples)
endif()
