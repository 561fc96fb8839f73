target_sources(rankone_tests PRIVATE cases_test.cpp)
set_source_files_properties(cases_test.cpp TARGET_DIRECTORY rankone_tests PROPERTIES
  COMPILE_DEFINITIONS RANKONE_CASES="${PROJECT_SOURCE_DIR}/tests/routing_cases.txt")
