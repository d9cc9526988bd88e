cmake_minimum_required(VERSION 3.22)
file(STRINGS include/nibble.h version_line REGEX "define NIB_VERSION")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(nibble VERSION ${version} LANGUAGES C)
if(SKBUILD)
    set(CMAKE_INSTALL_LIBDIR lib) # where the Python package looks
endif()
include(GNUInstallDirs)

include(CMakeDependentOption)
cmake_dependent_option(NIBBLE_TESTS "Build the tests and examples (needs cmocka)" ON "NOT SKBUILD" OFF)
option(NIBBLE_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Binaries lie side by side and find each other there, so the build folder can be moved.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set(CMAKE_INSTALL_RPATH "$ORIGIN" "$ORIGIN/${bin_to_lib}")

# Contraction into FMAs would make the quantisers' bytes depend on the compiler.
add_compile_options(-ffp-contract=off -fopenmp-simd -Wall -Wextra -Wshadow -Wstrict-prototypes
                    -Wno-missing-field-initializers $<$<BOOL:${NIBBLE_WERROR}>:-Werror>)
add_compile_definitions(_GNU_SOURCE)

find_package(Threads REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h)
if(NOT XXHASH_INCLUDE_DIR)
    message(FATAL_ERROR "xxhash.h is missing. Nibble needs libxxhash-dev and libjansson-dev.")
endif()

file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/kernels kernels/*)
list(TRANSFORM kernel_files PREPEND ${PROJECT_SOURCE_DIR}/kernels/ OUTPUT_VARIABLE kernel_paths)
file(CONFIGURE OUTPUT kernel_files.txt CONTENT "${kernel_files}")
add_custom_command(
    OUTPUT kernel_sources.c
    COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/kernels -DLIST=kernel_files.txt
            -DOUTPUT=kernel_sources.c -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
    DEPENDS ${kernel_paths} ${PROJECT_BINARY_DIR}/kernel_files.txt cmake/embed.cmake
    VERBATIM)

file(GLOB sources CONFIGURE_DEPENDS
     src/base/*.c src/format/*.c src/plan/*.c src/plan/families/*.c src/backend/*.c src/cpu/*.c
     src/cuda/*.c src/api/*.c)
add_library(nibble_objects OBJECT ${sources} ${PROJECT_BINARY_DIR}/kernel_sources.c)
target_include_directories(nibble_objects PUBLIC include src kernels ${XXHASH_INCLUDE_DIR})
target_compile_definitions(nibble_objects PUBLIC XXH_INLINE_ALL)
target_link_libraries(nibble_objects PUBLIC m ${CMAKE_DL_LIBS} Threads::Threads)

add_library(nibble SHARED)
target_include_directories(nibble PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(nibble PRIVATE nibble_objects)
target_link_options(nibble PRIVATE LINKER:--no-undefined)

add_subdirectory(src/io)
add_subdirectory(cli)

# The ABI only grows, so this stays 0. Programs that were linked with 0.1 ask for the name with no
# number, which is a link. A wheel cannot hold links, so its libraries have that name alone.
if(NOT SKBUILD)
    set_target_properties(nibble nibble_io PROPERTIES SOVERSION 0)
endif()
include(cmake/install.cmake)

if(NIBBLE_TESTS)
    enable_testing()
    add_subdirectory(tests/c)
    add_subdirectory(tests/blackwell)
    add_subdirectory(tests/compat)
    add_subdirectory(bench)
endif()
