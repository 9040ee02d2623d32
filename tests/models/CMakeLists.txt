add_library(triton_echo MODULE code/echo.c)
tensorlease_warnings(triton_echo)
