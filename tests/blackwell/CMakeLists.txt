# model/libnibble.so: the library's own objects, with the harness between them and CUDA.
file(GLOB_RECURSE model_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/kernels kernels/*)
list(TRANSFORM model_files PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/kernels/ OUTPUT_VARIABLE model_paths)
file(CONFIGURE OUTPUT model_files.txt CONTENT "${model_files}")
add_custom_command(
    OUTPUT model_sources.c
    COMMAND ${CMAKE_COMMAND} -DROOT=${CMAKE_CURRENT_SOURCE_DIR}/kernels -DLIST=model_files.txt
            -DOUTPUT=model_sources.c -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
    DEPENDS ${model_paths} ${CMAKE_CURRENT_BINARY_DIR}/model_files.txt
            ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
    VERBATIM)
set_property(SOURCE model_sources.c PROPERTY COMPILE_DEFINITIONS
    kernel_source_names=model_source_names kernel_source_texts=model_source_texts
    kernel_source_count=model_source_count)

add_library(nibble_model SHARED harness.c model_sources.c)
target_link_libraries(nibble_model PRIVATE nibble_objects)
target_link_options(nibble_model PRIVATE LINKER:--wrap=driver_load,--wrap=nvrtc_load
                    LINKER:--wrap=kernel_key,--wrap=kernel_verdict)
get_target_property(soversion nibble SOVERSION)
set_target_properties(nibble_model PROPERTIES OUTPUT_NAME nibble SOVERSION ${soversion}
                                              LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/model)

# With these beside it, the folder can stand in for the build folder.
add_custom_target(
    model_programs ALL
    COMMAND ${CMAKE_COMMAND} -E copy_if_different $<TARGET_FILE:nibble_cli> $<TARGET_FILE:nibble_io>
            ${PROJECT_BINARY_DIR}/model
    COMMAND ${CMAKE_COMMAND} -E create_symlink $<TARGET_FILE_NAME:nibble_io>
            ${PROJECT_BINARY_DIR}/model/$<TARGET_LINKER_FILE_NAME:nibble_io>
    DEPENDS nibble_cli nibble_io nibble_model)
