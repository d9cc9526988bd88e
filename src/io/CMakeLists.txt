find_path(JANSSON_INCLUDE_DIR jansson.h)
find_library(JANSSON_LIBRARY jansson)
if(NOT JANSSON_INCLUDE_DIR OR NOT JANSSON_LIBRARY)
    message(FATAL_ERROR "Jansson is missing. Nibble needs libjansson-dev.")
endif()

add_library(jansson INTERFACE)
target_include_directories(jansson SYSTEM INTERFACE ${JANSSON_INCLUDE_DIR})
target_link_libraries(jansson INTERFACE ${JANSSON_LIBRARY})

file(GLOB io_sources CONFIGURE_DEPENDS *.c)
add_library(nibble_io_objects OBJECT ${io_sources})
target_include_directories(nibble_io_objects PRIVATE ${PROJECT_SOURCE_DIR}/include ..
                                                     ${PROJECT_SOURCE_DIR}/kernels)
target_link_libraries(nibble_io_objects PUBLIC jansson m Threads::Threads)

add_library(nibble_io SHARED)
target_link_libraries(nibble_io PUBLIC nibble PRIVATE nibble_io_objects)
target_link_options(nibble_io PRIVATE LINKER:--no-undefined)
