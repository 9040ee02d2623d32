# The component `client`: the library, its headers, and what find_package(tensorlease) reads.

include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tensorlease)
set(version_file ${CMAKE_CURRENT_BINARY_DIR}/tensorlease-config-version.cmake)

set_target_properties(tensorlease_client PROPERTIES EXPORT_NAME client)
set_target_properties(tensorlease_proto PROPERTIES EXPORT_NAME proto)
install(TARGETS tensorlease_client tensorlease_proto EXPORT tensorlease-targets
  ARCHIVE COMPONENT client
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/ TYPE INCLUDE COMPONENT client)

write_basic_package_version_file(${version_file} COMPATIBILITY SameMajorVersion)
install(EXPORT tensorlease-targets NAMESPACE tensorlease::
  DESTINATION ${package_folder} COMPONENT client)
install(FILES cmake/tensorlease-config.cmake ${version_file}
  DESTINATION ${package_folder} COMPONENT client)
