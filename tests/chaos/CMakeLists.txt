add_library(triton_tardy MODULE tardy.c)
target_include_directories(triton_tardy PRIVATE ../models/code)
tensorlease_warnings(triton_tardy)
