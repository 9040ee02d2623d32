# One program holds every target. Other builds only list it, so that clang-tidy can parse it.
add_executable(fuzz EXCLUDE_FROM_ALL
  client_input.cc grpc_calls.cc main.cc mutator.cc npy.cc saved_state.cc upstream_replies.cc)
target_include_directories(fuzz PRIVATE ../unit)
target_compile_definitions(fuzz
  PRIVATE TENSORLEASE_STATE_SAMPLES="${PROJECT_SOURCE_DIR}/tests/unit/state")
target_link_libraries(fuzz
  PRIVATE tensorlease_api tensorlease_cli tensorlease_state PkgConfig::grpcpp)
target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
tensorlease_warnings(fuzz)

# libFuzzer is steered by the code that it covers, so only the parsers report to it.
if(TENSORLEASE_SANITIZE STREQUAL "address")
  set(parsers
    api/model_checks api/native/layout api/outputs api/request_checks api/transport/grpc/call
    api/transport/grpc/connection api/transport/grpc/wire
    api/transport/buffers base/datatype base/text
    broker/model cli/elements cli/npy state/state_file
    upstream/classifier upstream/grpc/wire upstream/http/wire upstream/tensor_size)
  foreach(parser IN LISTS parsers)
    set(source ${PROJECT_SOURCE_DIR}/daemon/${parser}.cc)
    if(NOT EXISTS ${source})
      message(FATAL_ERROR "The list of parsers to fuzz names ${source}, which does not exist.")
    endif()
    string(REGEX MATCH "^[a-z]+" layer ${parser})
    set_property(SOURCE ${source} DIRECTORY ${PROJECT_SOURCE_DIR}/daemon/${layer}
      APPEND PROPERTY COMPILE_OPTIONS -fsanitize-coverage=inline-8bit-counters,pc-table,trace-cmp)
  endforeach()
endif()
