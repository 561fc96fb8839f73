# Adds the CUDA kernels to the rankone target, or else absent.cpp, which says why there are none.
# With RANKONE_CUDA=AUTO, nothing about CUDA fails the build.
#
# The Python extension holds neither. It loads the kernels as a library of their own,
# rankone_cuda_module.

include("${CMAKE_CURRENT_LIST_DIR}/CudaArchitectures.cmake")

set(RANKONE_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO, ON or OFF")
string(TOUPPER "${RANKONE_CUDA}" cuda_mode)
if(cuda_mode STREQUAL "AUTO" AND NOT "$ENV{RANKONE_CUDA}" STREQUAL "")
  string(TOUPPER "$ENV{RANKONE_CUDA}" cuda_mode)
endif()

if(RANKONE_CUDA_MODULE)
  set(cuda_mode ON)
endif()

macro(rankone_without_cuda reason)
  if(RANKONE_CUDA_MODULE)
    message(FATAL_ERROR "${reason}.")
  elseif(cuda_mode AND NOT cuda_mode STREQUAL "AUTO")
    message(FATAL_ERROR "RANKONE_CUDA is on, but ${reason}. Mend that, or set RANKONE_CUDA=OFF.")
  endif()
  message(STATUS "rankone: no CUDA kernels, because ${reason}")
  target_sources(rankone PRIVATE src/kernels/cuda/absent.cpp)
  set_source_files_properties(src/kernels/cuda/absent.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
                              COMPILE_DEFINITIONS "RANKONE_WHY_NO_CUDA=\"${reason}\"")
  return()
endmacro()

# A reason becomes a string literal on a command line, and may quote a compiler or the user.
function(rankone_plain_words variable)
  string(REGEX REPLACE "[^-A-Za-z0-9.,:_+/'=]+" " " words "${${variable}}")
  string(STRIP "${words}" words)
  set(${variable} "${words}" PARENT_SCOPE)
endfunction()

# enable_language cannot fail softly, so first ask nvcc for what it and the kernels will need.
function(rankone_try_nvcc problem)
  set(trial "${PROJECT_BINARY_DIR}/cuda_trial")
  file(WRITE "${trial}.cu" "#include <span>\n__global__ void kernel() {}\nint main() {}\n")
  separate_arguments(flags NATIVE_COMMAND "$ENV{CUDAFLAGS} ${CMAKE_CUDA_FLAGS}")
  foreach(architecture IN LISTS CMAKE_CUDA_ARCHITECTURES)
    string(REGEX REPLACE "-.*" "" name "${architecture}")
    list(APPEND flags "-gencode=arch=compute_${name},code=sm_${name}")
  endforeach()
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" -std=c++20 -ccbin "${CMAKE_CUDA_HOST_COMPILER}"
                          ${flags} "${trial}.cu" -o "${trial}"
                  RESULT_VARIABLE failed OUTPUT_VARIABLE output ERROR_VARIABLE output)
  if(failed)
    string(REGEX MATCH "(error|fatal)[^\n]*" complaint "${output}")
    set(${problem} "nvcc failed a trial compile: ${complaint}" PARENT_SCOPE)
  endif()
endfunction()

if(NOT cuda_mode)
  rankone_without_cuda("RANKONE_CUDA is off")
endif()
rankone_torch_library("${RANKONE_TORCH_ROOT}" c10_cuda c10_cuda)
if(NOT EXISTS "${c10_cuda}")
  rankone_without_cuda("this torch was built without CUDA")
endif()
find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
             PATH_SUFFIXES bin)
if(NOT CMAKE_CUDA_COMPILER)
  rankone_without_cuda("there is no nvcc on PATH or in CUDA_HOME")
endif()
execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE nvcc_banner ERROR_QUIET)
string(REGEX MATCH "release ([0-9]+\\.[0-9]+)" _ "${nvcc_banner}")
set(cuda_version "${CMAKE_MATCH_1}")
if(NOT cuda_version VERSION_GREATER_EQUAL 12.1)
  rankone_without_cuda("nvcc is version '${cuda_version}', and 12.1 or newer is needed")
endif()

if(NOT TORCH_CUDA_ARCH_LIST)
  set(TORCH_CUDA_ARCH_LIST "$ENV{TORCH_CUDA_ARCH_LIST}")
endif()
if(NOT "$ENV{CUDAHOSTCXX}" STREQUAL "")
  set(CMAKE_CUDA_HOST_COMPILER "$ENV{CUDAHOSTCXX}")
elseif(NOT CMAKE_CUDA_HOST_COMPILER)
  set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")
  if(CMAKE_CXX_COMPILER_ARG1) # CXX="ccache g++"
    string(REGEX MATCH "[^ ]+" word "${CMAKE_CXX_COMPILER_ARG1}")
    if(NOT word MATCHES "^-")
      set(CMAKE_CUDA_HOST_COMPILER "${word}")
    endif()
  endif()
endif()
set(problem "")
rankone_cuda_architectures("${CMAKE_CUDA_COMPILER}" "${TORCH_CUDA_ARCH_LIST}"
                           CMAKE_CUDA_ARCHITECTURES problem)
if(NOT problem)
  rankone_try_nvcc(problem)
endif()
if(problem)
  rankone_plain_words(problem)
  rankone_without_cuda("${problem}")
endif()

set(CMAKE_CUDA_RUNTIME_LIBRARY Static) # loads on a machine with no driver
enable_language(CUDA)
find_library(RANKONE_CUDART cudart_static HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})
if(NOT RANKONE_CUDART)
  rankone_without_cuda("the CUDA toolkit has no libcudart_static")
endif()
list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
message(STATUS "rankone: CUDA ${cuda_version} kernels for ${architectures}")

add_library(rankone_cuda OBJECT src/kernels/cuda/backend.cu)
target_link_libraries(rankone_cuda PRIVATE rankone_settings)
# CMake learnt nvcc's flag for C++20 only in 3.25.2, and Debian 12 has 3.25.1.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set_target_properties(rankone_cuda PROPERTIES CUDA_STANDARD 20 UNITY_BUILD OFF)
# Denormals are flushed and products are fused only where written, as on the CPU.
target_compile_options(rankone_cuda PRIVATE --expt-relaxed-constexpr --ftz=true --fmad=false
                       -Xptxas=--warn-on-spills $<$<BOOL:${RANKONE_WERROR}>:-Xptxas=--warning-as-error>)
target_compile_definitions(rankone_cuda PRIVATE RANKONE_CUDA_VERSION="${cuda_version}")
if(cuda_mode STREQUAL "AUTO" AND NOT RANKONE_WERROR)
  set_property(TARGET rankone_cuda PROPERTY CUDA_COMPILER_LAUNCHER
               sh "${CMAKE_CURRENT_LIST_DIR}/kernels_or_absent.sh" ${CMAKE_CUDA_COMPILER_LAUNCHER})
  target_compile_definitions(rankone_cuda PRIVATE
    RANKONE_WHY_NO_CUDA="they failed to compile with nvcc ${cuda_version}")
endif()
target_sources(rankone PRIVATE $<TARGET_OBJECTS:rankone_cuda>)
# The Makefile generator asks this of any target that holds CUDA objects.
set_property(TARGET rankone PROPERTY CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES})
target_link_libraries(rankone PRIVATE "${c10_cuda}" "${RANKONE_CUDART}" ${CMAKE_DL_LIBS} rt)

if(RANKONE_CUDA_MODULE OR RANKONE_TESTS)
  add_library(rankone_cuda_module MODULE src/kernels/cuda/exports.cpp $<TARGET_OBJECTS:rankone_cuda>)
  target_link_libraries(rankone_cuda_module PRIVATE rankone_settings "${c10_cuda}" "${RANKONE_CUDART}"
                                                    ${CMAKE_DL_LIBS} rt pthread)
  # It must need nothing of the extension, and must not mix its CUDA runtime with torch's.
  target_link_options(rankone_cuda_module PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
  set_target_properties(rankone_cuda_module PROPERTIES OUTPUT_NAME rankone_cuda LINKER_LANGUAGE CXX
                        CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
endif()
