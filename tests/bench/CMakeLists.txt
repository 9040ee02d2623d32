# build/tests/bench/probe is a whole model folder: Triton finds a backend beside its configuration.
add_library(triton_probe MODULE probe.c)
target_include_directories(triton_probe PRIVATE ../models/code)
set_target_properties(triton_probe PROPERTIES LIBRARY_OUTPUT_DIRECTORY probe)
tensorlease_warnings(triton_probe)
configure_file(probe.pbtxt probe/config.pbtxt COPYONLY)
