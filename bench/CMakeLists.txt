# libestimates.so, for fit.py: the library with a cost model whose constants are variables.
add_library(estimates MODULE estimates.c "$<FILTER:$<TARGET_OBJECTS:nibble_objects>,EXCLUDE,/cost\\.c>")
target_include_directories(estimates PRIVATE $<TARGET_PROPERTY:nibble_objects,INCLUDE_DIRECTORIES>)
target_link_libraries(estimates PRIVATE m ${CMAKE_DL_LIBS} Threads::Threads)
