find_package(GTest REQUIRED)

add_subdirectory(bench)
add_subdirectory(cpp_client)
add_subdirectory(cuda)
add_subdirectory(models)
add_subdirectory(unit)
