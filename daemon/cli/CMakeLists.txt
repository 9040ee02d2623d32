find_package(absl REQUIRED)
find_package(CLI11 REQUIRED)

tensorlease_layer(cli
  SOURCES
    check_config.cc connection.cc convert.cc elements.cc infer.cc inputs.cc models.cc
    npy_format.cc npy_header.cc npy_parse.cc output_files.cc revoke.cc settings.cc status.cc
    status_screen.cc table.cc tensor_text.cc transfer.cc
  PUBLIC tensorlease_config
  PRIVATE absl::strings tensorlease_grpc)

# Only `serve` needs the rest of the daemon, so the layer's unit tests link without it.
add_executable(tensorlease_program main.cc serve.cc)
target_link_libraries(tensorlease_program PRIVATE tensorlease_cli tensorlease_service CLI11::CLI11)
set_target_properties(tensorlease_program PROPERTIES OUTPUT_NAME tensorlease)
tensorlease_warnings(tensorlease_program)
# Optimising CLI11 takes longer than the rest of this layer, to speed up what runs once.
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS -O0)
