# The portable daemon: the ordinary build's objects, linked with the static archives of their
# libraries. `./dev dist` builds it, as portable/tensorlease.

add_executable(tensorlease_portable EXCLUDE_FROM_ALL
  arc4random.cc fmt.cc $<TARGET_OBJECTS:tensorlease_program>)
set_target_properties(tensorlease_portable PROPERTIES
  OUTPUT_NAME tensorlease RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/portable)
tensorlease_warnings(tensorlease_portable)
add_dependencies(tensorlease_portable tensorlease_program)

# By file, since linking to a target would bring its shared libraries along.
get_property(our_archives GLOBAL PROPERTY TENSORLEASE_ARCHIVES)
set_target_properties(tensorlease_portable PROPERTIES
  LINK_DEPENDS $<TARGET_FILE:tensorlease_program>)
list(TRANSFORM our_archives REPLACE ".+" "$<TARGET_FILE:\\0>")

set(archives ${grpcpp_STATIC_LIBRARIES} boost_container boost_json nghttp2 protobuf uv_a yaml-cpp)
list(REMOVE_DUPLICATES archives)
list(REMOVE_ITEM archives atomic dl m pthread rt)
list(TRANSFORM archives REPLACE ".+" "-l:lib\\0.a")

# libacl and libsystemd are on every host, and their licence wants them replaceable. libgcc's
# archive would need glibc 2.35.
target_link_libraries(tensorlease_portable PRIVATE
  "$<LINK_GROUP:RESCAN,${our_archives};${archives}>" -lacl -lsystemd)
target_link_options(tensorlease_portable PRIVATE -static-libstdc++ -shared-libgcc -s
  LINKER:--gc-sections,--dependency-file=portable/inputs.d)
