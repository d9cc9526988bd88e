set(release ${CMAKE_CURRENT_SOURCE_DIR}/0.1)
add_compile_definitions(STORED="tests/compat/0.1/stored") # the programs run from the checkout

# Empty libraries with the names and functions of 0.1's. A program that is linked with them asks the
# loader for just what an old binary does, and gets today's libraries from the build folder.
foreach(name nibble nibble_io)
    file(STRINGS ${release}/include/${name}.h declarations REGEX "^NIB_API ")
    string(REGEX MATCHALL "nib_[a-z0-9_]+\\(" functions "${declarations}")
    list(TRANSFORM functions REPLACE "(.+)" "void \\1void) {}\n")
    list(JOIN functions "" text)
    file(CONFIGURE OUTPUT old_${name}.c CONTENT "${text}")
    add_library(old_${name} SHARED old_${name}.c)
    set_target_properties(old_${name} PROPERTIES OUTPUT_NAME ${name} C_VISIBILITY_PRESET default
                          LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endforeach()

add_executable(old_binary old_program.c)
target_include_directories(old_binary PRIVATE ${release}/include)
target_link_libraries(old_binary PRIVATE old_nibble_io old_nibble ${CMOCKA_LIBRARY} m)
add_dependencies(old_binary nibble_io)

# The same source must also compile with today's headers.
add_executable(old_source old_program.c)
target_link_libraries(old_source PRIVATE nibble_io ${CMOCKA_LIBRARY} m)
set_target_properties(old_source PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

add_executable(tuned_plans tuned_plans.c)
target_link_libraries(tuned_plans PRIVATE support nibble_objects nibble_io_objects ${CMOCKA_LIBRARY})

foreach(name old_binary old_source tuned_plans)
    add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endforeach()
