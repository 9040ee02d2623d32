if(NOT TARGET tensorlease_cuda_headers)
  message(STATUS "No cuda.h, so no emulated CUDA driver for the tests.")
  return()
endif()

add_library(cuda_emulator OBJECT
  emulator/driver_api.cc emulator/machine.cc emulator/process.cc emulator/work_queue.cc)
set_target_properties(cuda_emulator PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_link_libraries(cuda_emulator PUBLIC tensorlease_cuda_headers)
tensorlease_unity(cuda_emulator)
tensorlease_warnings(cuda_emulator)

# libcuda.so.1, for the daemon and its clients.
add_library(emulated_cuda SHARED)
target_link_libraries(emulated_cuda PRIVATE cuda_emulator)
set_target_properties(emulated_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1)

# For Triton. It has its own copy of the driver, so that the real CUDA runtime inside Triton finds
# none, and Triton keeps its models on the CPU.
add_library(triton_preload MODULE emulator/runtime_api.cc)
target_link_libraries(triton_preload PRIVATE cuda_emulator)
tensorlease_warnings(triton_preload)
add_dependencies(emulated_cuda triton_preload)

# The backend of the model `add_one`, for the emulated driver and for real ones.
add_library(triton_add_one MODULE kernel/backend.c)
target_include_directories(triton_add_one PRIVATE ../models/code)
target_compile_definitions(triton_add_one PRIVATE _GNU_SOURCE)
target_link_libraries(triton_add_one PRIVATE tensorlease_cuda_headers ${CMAKE_DL_LIBS})
tensorlease_warnings(triton_add_one)

# A build with cuda.h has no other use for this file, which must go on compiling all the same.
add_library(without_cuda OBJECT ${PROJECT_SOURCE_DIR}/daemon/memory/cuda/without_cuda.cc)
target_link_libraries(without_cuda PRIVATE tensorlease_base)
tensorlease_warnings(without_cuda)
