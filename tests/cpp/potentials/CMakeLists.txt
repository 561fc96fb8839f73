rankone_test_program(own_optimizer ${PROJECT_SOURCE_DIR}/examples/cpp/own_optimizer.cpp)
add_test(NAME tutorial COMMAND own_optimizer)
