target_sources(rankone_tests PRIVATE checkpoint_test.cpp contract_test.cpp routing_test.cpp
                                     update_test.cpp)
set_source_files_properties(checkpoint_test.cpp TARGET_DIRECTORY rankone_tests PROPERTIES
  COMPILE_DEFINITIONS RANKONE_FIXTURES="${PROJECT_SOURCE_DIR}/tests/cpp/fixtures")

# tests/python/test_cpp_parity.py runs this. It links GoogleTest to share the precompiled header.
add_executable(rankone_parity parity_main.cpp)
target_link_libraries(rankone_parity PRIVATE rankone rankone_settings GTest::gtest)
target_precompile_headers(rankone_parity REUSE_FROM rankone_tests)
