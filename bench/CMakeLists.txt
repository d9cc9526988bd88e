# libestimates.so, for fit.py: the library, with its cost model in reach.
add_library(estimates MODULE estimates.c)
target_link_libraries(estimates PRIVATE nibble_objects)
