# Adds the CUDA kernels to the rankone target, where torch has CUDA and there is an nvcc.

set(RANKONE_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO, ON or OFF")
if(RANKONE_CUDA STREQUAL "AUTO" AND DEFINED ENV{RANKONE_CUDA})
  set(RANKONE_CUDA "$ENV{RANKONE_CUDA}")
endif()
if(NOT RANKONE_CUDA)
  return()
endif()

macro(rankone_without_cuda reason)
  if(NOT RANKONE_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "RANKONE_CUDA is on, but ${reason}. Mend that, or set RANKONE_CUDA=OFF.")
  endif()
  message(STATUS "rankone: no CUDA kernels, because ${reason}")
  return()
endmacro()

rankone_torch_library("${RANKONE_TORCH_ROOT}" c10_cuda c10_cuda)
if(NOT EXISTS "${c10_cuda}")
  rankone_without_cuda("this torch was built without CUDA")
endif()
find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
             PATH_SUFFIXES bin)
if(NOT CMAKE_CUDA_COMPILER)
  rankone_without_cuda("there is no nvcc on PATH or in CUDA_HOME")
endif()
execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE nvcc_banner)
string(REGEX MATCH "release ([0-9]+\\.[0-9]+)" _ "${nvcc_banner}")
set(cuda_version "${CMAKE_MATCH_1}")
if(NOT cuda_version VERSION_GREATER_EQUAL 12.1) # kernel arguments above 4 KB
  rankone_without_cuda("nvcc is version '${cuda_version}', and 12.1 or newer is needed")
endif()

if(NOT TORCH_CUDA_ARCH_LIST)
  set(TORCH_CUDA_ARCH_LIST "$ENV{TORCH_CUDA_ARCH_LIST}")
endif()
if(NOT TORCH_CUDA_ARCH_LIST)
  set(TORCH_CUDA_ARCH_LIST "7.5;8.0;9.0+PTX")
endif()
string(REPLACE " " ";" arch_list "${TORCH_CUDA_ARCH_LIST}")
set(CMAKE_CUDA_ARCHITECTURES "")
foreach(arch IN LISTS arch_list)
  if(NOT arch MATCHES "^([0-9]+)\\.([0-9][a-z]?)(\\+PTX)?$")
    message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST must look like '8.0;9.0+PTX', but has '${arch}'")
  endif()
  list(APPEND CMAKE_CUDA_ARCHITECTURES "${CMAKE_MATCH_1}${CMAKE_MATCH_2}-real")
  if(CMAKE_MATCH_3)
    list(APPEND CMAKE_CUDA_ARCHITECTURES "${CMAKE_MATCH_1}${CMAKE_MATCH_2}-virtual")
  endif()
endforeach()

set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static) # loads on a machine with no driver
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
message(STATUS "rankone: CUDA ${cuda_version} kernels for ${TORCH_CUDA_ARCH_LIST}")

add_library(rankone_cuda OBJECT src/kernels/cuda/backend.cu)
target_link_libraries(rankone_cuda PRIVATE rankone_settings)
# Denormals are flushed and products are fused only where written, as on the CPU.
target_compile_options(rankone_cuda PRIVATE --expt-relaxed-constexpr --ftz=true --fmad=false
                       -Xptxas=--warn-on-spills $<$<BOOL:${RANKONE_WERROR}>:-Xptxas=--warning-as-error>)
target_sources(rankone PRIVATE $<TARGET_OBJECTS:rankone_cuda>)
get_target_property(cudart CUDA::cudart_static IMPORTED_LOCATION)
target_link_libraries(rankone PRIVATE "${c10_cuda}" "${cudart}" ${CMAKE_DL_LIBS} rt)
set_property(SOURCE src/build_info.cpp src/linalg/backend.cpp APPEND
             PROPERTY COMPILE_DEFINITIONS RANKONE_CUDA_VERSION="${cuda_version}")
