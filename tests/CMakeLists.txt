find_package(GTest REQUIRED)

add_subdirectory(bench)
add_subdirectory(chaos)
add_subdirectory(cpp_client)
add_subdirectory(cuda)
add_subdirectory(fuzz)
add_subdirectory(models)
add_subdirectory(unit)
