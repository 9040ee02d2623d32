# A project that embeds this one may have found or built its own.
if(NOT TARGET protobuf::libprotobuf)
  find_package(Protobuf REQUIRED)
endif()

# Adds a library of the C++ that protoc generates. With GRPC, it holds the service's stubs.
function(tensorlease_proto_library target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "GRPC" "" "FILES")
  set(out ${CMAKE_CURRENT_BINARY_DIR})
  if(arg_GRPC)
    set(suffix grpc.pb)
    set(flags --grpc_out=${out} --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN})
  else()
    set(suffix pb)
    set(flags --cpp_out=${out})
  endif()

  add_library(${target} STATIC)
  set_property(GLOBAL APPEND PROPERTY TENSORLEASE_ARCHIVES ${target})
  foreach(file IN LISTS arg_FILES)
    string(REGEX REPLACE "proto$" ${suffix} stem ${out}/${file})
    add_custom_command(
      OUTPUT ${stem}.cc ${stem}.h
      COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} ${flags} ${file}
      DEPENDS ${file})
    target_sources(${target} PRIVATE ${stem}.cc)
  endforeach()
  target_include_directories(${target} SYSTEM PUBLIC $<BUILD_INTERFACE:${out}>)
  target_link_libraries(${target} PUBLIC protobuf::libprotobuf)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
endfunction()

tensorlease_proto_library(tensorlease_proto
  FILES tensorlease/v1/tensorlease.proto tensorlease/v1/lane.proto)

# The C++ client needs only protobuf, so gRPC is optional unless the daemon is built.
find_package(PkgConfig QUIET)
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin)
if(PkgConfig_FOUND)
  pkg_check_modules(grpcpp QUIET IMPORTED_TARGET GLOBAL grpc++)
endif()
if(grpcpp_FOUND AND GRPC_CPP_PLUGIN)
  tensorlease_proto_library(tensorlease_grpc GRPC FILES tensorlease/v1/tensorlease.proto)
  target_link_libraries(tensorlease_grpc PUBLIC tensorlease_proto PkgConfig::grpcpp)
  # It is built only for whoever links it.
  set_target_properties(tensorlease_grpc PROPERTIES EXCLUDE_FROM_ALL ON)
elseif(TENSORLEASE_BUILD_DAEMON)
  message(FATAL_ERROR
    "The daemon needs pkg-config, gRPC and grpc_cpp_plugin. `./dev setup` installs them.")
endif()

if(TENSORLEASE_BUILD_DAEMON)
  tensorlease_proto_library(tensorlease_triton_proto
    FILES inference/inference.proto inference/model_config.proto inference/model_control.proto)
  tensorlease_proto_library(tensorlease_saved_proto FILES tensorlease/saved/saved.proto)
  target_link_libraries(tensorlease_saved_proto PUBLIC tensorlease_proto)
  tensorlease_proto_library(tensorlease_relay_proto FILES tensorlease/relay/relay.proto)
  target_link_libraries(tensorlease_relay_proto PUBLIC tensorlease_proto tensorlease_triton_proto)
  tensorlease_proto_library(tensorlease_standard_proto
    FILES grpc/health/v1/health.proto grpc/reflection/v1/reflection.proto)
endif()
