cmake_minimum_required(VERSION 3.25)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
set(CMAKE_OSX_DEPLOYMENT_TARGET 13.3 CACHE STRING "The first macOS with std::to_chars for floats")
project(rankone VERSION ${version} LANGUAGES CXX)

option(RANKONE_PYTHON "Build the Python extension" OFF)
option(RANKONE_PACKAGE "Build only what the Python package needs" OFF)
option(RANKONE_CUDA_MODULE "Build only the CUDA kernels, as the library that Python loads" OFF)
option(RANKONE_FRONTEND "Compile the libtorch front end even with RANKONE_PACKAGE" OFF)
option(RANKONE_TESTS "Build the C++ tests" OFF)
if(RANKONE_TESTS) # whoever tests also edits, and rebuilds
  set(unity OFF)
else()
  set(unity ON)
endif()
option(RANKONE_UNITY "Compile each target as one file: a quick build, but slow rebuilds" ${unity})
option(RANKONE_WERROR "Fail on warnings and on register spills" OFF)
option(RANKONE_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
set(RANKONE_TORCH_ROOT "" CACHE PATH "libtorch's folder; by default, that of Python's torch")

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(RANKONE_UNITY) # most of a file's time goes into torch's headers and their templates
  set(CMAKE_UNITY_BUILD ON)
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
  set(CMAKE_DISABLE_PRECOMPILE_HEADERS ON)
endif()
if(RANKONE_PACKAGE)
  set(RANKONE_PYTHON ON)
endif()
if(RANKONE_PACKAGE OR RANKONE_CUDA_MODULE)
  # The binary uses whichever torch Python has loaded, so environments can share it.
  set(CMAKE_SKIP_RPATH ON)
endif()

if(RANKONE_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
endif()
if(NOT RANKONE_TORCH_ROOT)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE RANKONE_TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT RANKONE_TORCH_ROOT)
    message(FATAL_ERROR "${Python_EXECUTABLE} has no torch. Install it there, or set "
                        "RANKONE_TORCH_ROOT to a libtorch folder.")
  endif()
endif()
include(cmake/Torch.cmake)
rankone_torch_version("${RANKONE_TORCH_ROOT}" RANKONE_TORCH_VERSION)
if(RANKONE_TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "rankone needs torch 2.11 or newer, but found ${RANKONE_TORCH_VERSION}.")
endif()
rankone_import_torch("${RANKONE_TORCH_ROOT}")

# What every file of this project is compiled with.
add_library(rankone_settings INTERFACE)
target_include_directories(rankone_settings INTERFACE include src)
target_link_libraries(rankone_settings INTERFACE rankone::torch_cpu)
set(cxx_flags -Wno-psabi)
if(RANKONE_WERROR OR NOT RANKONE_PACKAGE) # looking for them takes time
  list(APPEND cxx_flags -Wall -Wextra -Wno-missing-field-initializers)
endif()
if(RANKONE_WERROR)
  list(APPEND cxx_flags -Werror)
endif()
target_compile_options(rankone_settings INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${cxx_flags}>")
if(RANKONE_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

add_library(rankone STATIC)
add_library(rankone::rankone ALIAS rankone)
if(RANKONE_PACKAGE OR RANKONE_CUDA_MODULE)
  set_property(TARGET rankone PROPERTY EXCLUDE_FROM_ALL ON)
endif()
if(RANKONE_CUDA_MODULE)
  include(cmake/Cuda.cmake)
  return()
endif()

# By folder, so that a new potential is one file.
set(patterns bases engine engine/distributed linalg potentials presets routing)
list(TRANSFORM patterns REPLACE "(.+)" "src/\\1/*.cpp")
file(GLOB core_sources CONFIGURE_DEPENDS src/*.cpp ${patterns})
file(GLOB kernel_sources CONFIGURE_DEPENDS src/kernels/cpu/*.cpp)
file(GLOB frontend_sources CONFIGURE_DEPENDS src/frontend/*.cpp src/frontend/version_1/*.cpp)
# The one file of the kernels that includes ATen's tensors, which the core has parsed anyway.
list(REMOVE_ITEM kernel_sources "${PROJECT_SOURCE_DIR}/src/kernels/cpu/isa.cpp")
list(APPEND core_sources "${PROJECT_SOURCE_DIR}/src/kernels/cpu/isa.cpp")

find_package(Threads REQUIRED)
add_subdirectory(src/engine/distributed)
include(cmake/CpuLoops.cmake)
add_library(rankone_kernels OBJECT ${kernel_sources})
target_link_libraries(rankone_kernels PRIVATE rankone_settings)
set(kernel_objects $<TARGET_OBJECTS:rankone_kernels> ${loop_objects})

# Spares the compiler the operators that nobody calls. A newer torch's headers might call more.
add_library(rankone_few_operators INTERFACE)
if(RANKONE_TORCH_VERSION VERSION_LESS_EQUAL 2.16)
  target_include_directories(rankone_few_operators INTERFACE cmake/slim)
  target_compile_definitions(rankone_few_operators INTERFACE AT_PER_OPERATOR_HEADERS)
endif()

# The core is all between the kernels and the front ends. This compiles it as part of `target`.
function(rankone_add_core target)
  target_sources(${target} PRIVATE ${core_sources})
  target_link_libraries(${target} PRIVATE rankone_settings rankone_few_operators)
  target_compile_definitions(${target} PRIVATE RANKONE_VERSION="${PROJECT_VERSION}"
                             $<$<BOOL:${RANKONE_DISTRIBUTED}>:RANKONE_DISTRIBUTED>)
  # A unity build has no precompiled header, but must accept the same sources.
  set_property(TARGET ${target} PROPERTY UNITY_BUILD_CODE_BEFORE_INCLUDE "#include <ATen/ops/empty.h>")
endfunction()

if(NOT RANKONE_PACKAGE)
  add_library(rankone_core OBJECT)
  rankone_add_core(rankone_core)
  target_precompile_headers(rankone_core PRIVATE <ATen/core/Tensor.h> <ATen/ops/empty.h>)

  target_sources(rankone PRIVATE ${frontend_sources} $<TARGET_OBJECTS:rankone_core>
                                 $<TARGET_OBJECTS:rankone_kernels>)
  target_compile_features(rankone PUBLIC cxx_std_20)
  target_include_directories(rankone PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                            $<INSTALL_INTERFACE:include>)
  target_link_libraries(rankone PUBLIC rankone::torch
                                PRIVATE $<BUILD_INTERFACE:rankone_settings> Threads::Threads)
  target_precompile_headers(rankone PRIVATE <ATen/core/Tensor.h> <ATen/ops/empty.h>)
  set_property(TARGET rankone PROPERTY UNITY_BUILD_CODE_BEFORE_INCLUDE "#include <ATen/ops/empty.h>")
  include(cmake/Cuda.cmake)
endif()

if(RANKONE_PYTHON)
  add_subdirectory(src/bindings)
endif()

if(NOT RANKONE_PACKAGE)
  include(CMakePackageConfigHelpers)
  set(package_folder lib/cmake/rankone)
  install(TARGETS rankone EXPORT rankoneTargets ARCHIVE DESTINATION lib)
  install(DIRECTORY include/ DESTINATION include)
  install(EXPORT rankoneTargets NAMESPACE rankone:: DESTINATION ${package_folder})
  configure_package_config_file(cmake/rankoneConfig.cmake.in rankoneConfig.cmake
                                INSTALL_DESTINATION ${package_folder})
  write_basic_package_version_file(rankoneConfigVersion.cmake COMPATIBILITY SameMajorVersion)
  install(FILES cmake/Torch.cmake ${PROJECT_BINARY_DIR}/rankoneConfig.cmake
                ${PROJECT_BINARY_DIR}/rankoneConfigVersion.cmake DESTINATION ${package_folder})
endif()

if(RANKONE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
