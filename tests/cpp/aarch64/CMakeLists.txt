# The CPU kernels and their tensor-free tests, cross-compiled against torch's headers alone.
cmake_minimum_required(VERSION 3.25)

set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
project(rankone_aarch64 CXX)

set(RANKONE_TORCH_ROOT "" CACHE PATH "The folder of a torch for any processor")
set(GOOGLETEST /usr/src/googletest/googletest CACHE PATH "GoogleTest's sources")
set(root "${PROJECT_SOURCE_DIR}/../../..")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

add_library(rankone_settings INTERFACE)
target_include_directories(rankone_settings INTERFACE "${root}/src")
target_include_directories(rankone_settings SYSTEM INTERFACE "${RANKONE_TORCH_ROOT}/include")
target_compile_options(rankone_settings INTERFACE -O3 -Wall -Wextra -Werror -Wno-psabi
                       -Wno-missing-field-initializers)

file(GLOB sources CONFIGURE_DEPENDS "${root}/src/kernels/cpu/*.cpp")
add_library(rankone STATIC ${sources} torch_stand_in.cpp)
target_link_libraries(rankone PRIVATE rankone_settings)
include("${root}/cmake/CpuLoops.cmake")

add_executable(kernel_tests ../kernels/cpu_kernels_test.cpp ../kernels/element_test.cpp
                            "${GOOGLETEST}/src/gtest-all.cc" "${GOOGLETEST}/src/gtest_main.cc")
target_include_directories(kernel_tests PRIVATE "${root}/src")
target_include_directories(kernel_tests SYSTEM PRIVATE "${RANKONE_TORCH_ROOT}/include"
                                                       "${GOOGLETEST}" "${GOOGLETEST}/include")
target_link_libraries(kernel_tests PRIVATE rankone)
