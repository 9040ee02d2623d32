include(GoogleTest)

# Builds the tests of one layer of the daemon from every .cc file in the folder of its name.
function(tensorlease_unit_tests layer)
  file(GLOB sources CONFIGURE_DEPENDS ${layer}/*.cc)
  if(NOT sources)
    return()
  endif()
  add_executable(${layer}_tests ${sources})
  target_link_libraries(${layer}_tests PRIVATE tensorlease_${layer} GTest::gmock_main)
  # Unoptimised tests compile in half the time.
  target_compile_options(${layer}_tests PRIVATE -O0)
  tensorlease_unity(${layer}_tests)
  tensorlease_warnings(${layer}_tests)
  gtest_discover_tests(${layer}_tests DISCOVERY_MODE PRE_TEST)
endfunction()

foreach(layer base config broker state upstream api cli)
  tensorlease_unit_tests(${layer})
endforeach()
target_compile_definitions(state_tests PRIVATE SAMPLES="${CMAKE_CURRENT_SOURCE_DIR}/state")
# The soak runs these a million times. A quick build has one precompiled header, for -O0.
if(NOT TENSORLEASE_SANITIZE AND NOT TENSORLEASE_QUICK)
  set_source_files_properties(
    broker/simulated_payload.cc broker/simulated_upstream.cc broker/simulation.cc
    PROPERTIES COMPILE_OPTIONS -O2)
endif()
