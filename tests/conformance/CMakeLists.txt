find_package(Boost 1.81 REQUIRED CONFIG COMPONENTS json)

add_executable(conformance_driver drivers/cpp/driver.cc drivers/cpp/json.cc)
target_link_libraries(conformance_driver PRIVATE tensorlease::client Boost::json)
target_compile_options(conformance_driver PRIVATE -O0)
set_target_properties(conformance_driver PROPERTIES
  OUTPUT_NAME driver RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
tensorlease_warnings(conformance_driver)
