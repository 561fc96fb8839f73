target_sources(rankone_tests PRIVATE own_potential_test.cpp)

add_executable(own_optimizer ${PROJECT_SOURCE_DIR}/examples/cpp/own_optimizer.cpp)
target_link_libraries(own_optimizer PRIVATE rankone rankone_settings GTest::gtest)
target_precompile_headers(own_optimizer REUSE_FROM rankone_tests)
add_test(NAME tutorial COMMAND own_optimizer)
