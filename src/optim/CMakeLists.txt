target_sources(rankone PRIVATE checkpoint.cpp group_options.cpp optimizer.cpp ranks.cpp routing.cpp weights.cpp)
