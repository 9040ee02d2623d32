# Only cuda.h is needed to build: the driver is loaded at run time.
set(TENSORLEASE_CUDA_INCLUDE_DIR "" CACHE PATH "The folder of cuda.h, if no toolkit is installed")

find_package(CUDAToolkit 11.4 QUIET)
if(CUDAToolkit_FOUND)
  set(cuda_headers ${CUDAToolkit_INCLUDE_DIRS})
elseif(TENSORLEASE_CUDA_INCLUDE_DIR)
  if(NOT EXISTS ${TENSORLEASE_CUDA_INCLUDE_DIR}/cuda.h)
    message(FATAL_ERROR "TENSORLEASE_CUDA_INCLUDE_DIR has no cuda.h: ${TENSORLEASE_CUDA_INCLUDE_DIR}")
  endif()
  set(cuda_headers ${TENSORLEASE_CUDA_INCLUDE_DIR})
endif()

if(cuda_headers)
  add_library(tensorlease_cuda_headers INTERFACE)
  target_include_directories(tensorlease_cuda_headers SYSTEM INTERFACE ${cuda_headers})
  tensorlease_layer(cuda
    SOURCES cuda_memory.cc
    PUBLIC tensorlease_base
    PRIVATE tensorlease_config tensorlease_cuda_headers ${CMAKE_DL_LIBS})
else()
  message(STATUS "No cuda.h, so no GPU leases. Install the CUDA Toolkit, "
                 "or set TENSORLEASE_CUDA_INCLUDE_DIR.")
  tensorlease_layer(cuda SOURCES without_cuda.cc PUBLIC tensorlease_base)
endif()
