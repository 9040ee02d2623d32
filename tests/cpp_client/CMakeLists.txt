# pytest runs these, since they need a daemon and a Triton: see cases.py.
add_library(cpp_client_harness STATIC harness.cc)
target_link_libraries(cpp_client_harness PUBLIC tensorlease::client GTest::gtest_main)

add_executable(cpp_client_tests
  client_test.cc concurrency_test.cc contents_test.cc infer_test.cc lease_test.cc
  many_calls_test.cc process_test.cc restart_test.cc stateful_test.cc timeout_test.cc)
add_executable(cpp_client_cuda_tests cuda_test.cc)

foreach(target cpp_client_tests cpp_client_cuda_tests)
  target_link_libraries(${target} PRIVATE cpp_client_harness ${CMAKE_DL_LIBS})
endforeach()
foreach(target cpp_client_harness cpp_client_tests cpp_client_cuda_tests)
  target_compile_options(${target} PRIVATE -O0)
  tensorlease_unity(${target})
  tensorlease_warnings(${target})
endforeach()
