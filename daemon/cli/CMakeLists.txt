find_package(absl REQUIRED)
find_package(Boost 1.81 REQUIRED CONFIG COMPONENTS json)
find_package(CLI11 REQUIRED)

tensorlease_layer(cli
  SOURCES
    connection.cc elements.cc health.cc infer.cc inputs.cc load.cc models.cc npy.cc outputs.cc
    revoke.cc settings.cc status.cc status_screen.cc status_verdict.cc terminal.cc
  PUBLIC tensorlease_config tensorlease_grpc
  PRIVATE absl::strings Boost::json)

# Only these commands need the rest of the daemon, so the layer's unit tests link without it.
add_executable(tensorlease_program main.cc check_config.cc serve.cc
  doctor/as_client.cc doctor/as_daemon.cc doctor/doctor.cc doctor/upstream.cc)
target_link_libraries(tensorlease_program PRIVATE
  tensorlease_cli tensorlease_service tensorlease_memory tensorlease_upstream CLI11::CLI11)
set_target_properties(tensorlease_program PROPERTIES OUTPUT_NAME tensorlease)
tensorlease_warnings(tensorlease_program)
