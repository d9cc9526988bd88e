file(GLOB cli_sources CONFIGURE_DEPENDS *.c)
add_executable(nibble_cli ${cli_sources})
set_target_properties(nibble_cli PROPERTIES OUTPUT_NAME nibble)
target_link_libraries(nibble_cli PRIVATE nibble_io jansson m Threads::Threads)
