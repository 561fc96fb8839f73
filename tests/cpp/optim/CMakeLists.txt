# tests/python/test_cpp_parity.py runs this.
rankone_test_program(rankone_parity parity_main.cpp)
