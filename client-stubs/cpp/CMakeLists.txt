option(TENSORLEASE_INSTALL_CLIENT "Install the C++ client" ${PROJECT_IS_TOP_LEVEL})

find_package(Threads REQUIRED)

function(tensorlease_client_library target)
  add_library(${target} ${ARGN}
    src/attach.cc src/blueprint.cc src/catalogue.cc src/client.cc src/direct.cc src/draft.cc
    src/flight.cc src/fork.cc src/frames.cc src/future.cc src/gpu.cc src/io.cc src/lane.cc
    src/leases.cc src/ledger.cc src/messages.cc src/model.cc src/pool.cc src/raw_lease.cc
    src/region.cc src/reply.cc src/ring.cc src/sequence.cc src/session.cc src/socket.cc
    src/stage.cc src/tensor.cc src/tensor_state.cc src/wire.cc)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target}
    PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
  target_link_libraries(${target} PRIVATE tensorlease_proto Threads::Threads ${CMAKE_DL_LIBS})
  tensorlease_warnings(${target})
endfunction()

tensorlease_client_library(tensorlease_client STATIC)
add_library(tensorlease::client ALIAS tensorlease_client)
# As one translation unit it reads protobuf's headers once, which is most of the build time.
set_target_properties(tensorlease_client PROPERTIES
  POSITION_INDEPENDENT_CODE ON UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

if(TENSORLEASE_INSTALL_CLIENT)
  include(cmake/Install.cmake)
endif()

if(TENSORLEASE_BUILD_TESTS)
  # Never built. It lists the files one by one in compile_commands.json, for clang-tidy and editors.
  tensorlease_client_library(tensorlease_client_files OBJECT EXCLUDE_FROM_ALL)
  add_subdirectory(examples)
endif()
