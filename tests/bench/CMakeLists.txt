# build/tests/bench/NAME is a whole model folder: Triton finds a backend beside its configuration.
foreach(model flood probe)
  add_library(triton_${model} MODULE models/${model}.c)
  target_include_directories(triton_${model} PRIVATE ../models/code)
  set_target_properties(triton_${model} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${model})
  tensorlease_warnings(triton_${model})
  configure_file(models/${model}.pbtxt ${model}/config.pbtxt COPYONLY)
endforeach()

add_executable(bench_cpp
  programs/cpp/by_hand.cc programs/cpp/grpc.cc programs/cpp/http.cc programs/cpp/main.cc)
target_link_libraries(bench_cpp PRIVATE tensorlease::client tensorlease_grpc tensorlease_triton_proto)
set_target_properties(bench_cpp PROPERTIES
  OUTPUT_NAME cpp RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
tensorlease_warnings(bench_cpp)
