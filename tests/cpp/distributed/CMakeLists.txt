# torch's wheels lack Gloo's headers, so pytest makes the ranks, and each loads this module.
add_library(rankone_on_ranks MODULE on_ranks.cpp)
target_link_libraries(rankone_on_ranks PRIVATE rankone rankone_settings)
set_target_properties(rankone_on_ranks PROPERTIES PREFIX "" SUFFIX ".so")
