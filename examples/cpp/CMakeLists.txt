cmake_minimum_required(VERSION 3.25)
project(rankone_example LANGUAGES CXX)

# The target brings torch's headers and libraries, and C++20.
find_package(rankone REQUIRED)

add_executable(train train.cpp)
target_link_libraries(train PRIVATE rankone::rankone)
