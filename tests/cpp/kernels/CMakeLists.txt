# Apart from rankone_tests, because these run kernels and so need optimizing.
add_executable(rankone_kernel_tests cpu_narrow_test.cpp cuda_on_cpu_test.cpp integer_tiles_test.cpp)
target_link_libraries(rankone_kernel_tests PRIVATE rankone rankone_settings GTest::gtest_main)
target_compile_options(rankone_kernel_tests PRIVATE -O1)
add_test(NAME kernels COMMAND rankone_kernel_tests --gtest_brief=1)
