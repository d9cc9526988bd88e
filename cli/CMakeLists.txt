file(GLOB cli_sources CONFIGURE_DEPENDS *.c)
add_executable(nibble_cli ${cli_sources})
set_target_properties(nibble_cli PROPERTIES OUTPUT_NAME nibble)
target_include_directories(nibble_cli PRIVATE ${PROJECT_SOURCE_DIR}/kernels) # for ggml's grids
target_link_libraries(nibble_cli PRIVATE nibble_io jansson m Threads::Threads)
