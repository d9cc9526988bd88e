# The llama.cpp plug-in; see docs/llama-cpp.md. It is a project of its own, so that the library
# needs neither C++ nor ggml.
cmake_minimum_required(VERSION 3.22)
project(nibble_llama LANGUAGES CXX)

set(LLAMA_CPP "" CACHE PATH "The source that your llama.cpp was built from")
set(NIBBLE_BUILD "" CACHE PATH "The folder of libnibble.so, which receives the plug-in")
set(ggml ${LLAMA_CPP}/ggml)
if(NOT EXISTS ${ggml}/src/ggml-cpu/traits.h)
    message(FATAL_ERROR "LLAMA_CPP is \"${LLAMA_CPP}\"; it must be a folder of llama.cpp's source, "
                        "with ggml/src/ggml-cpu/traits.h")
endif()

# What ggml_version() and ggml_commit() answer in a build of that source.
file(STRINGS ${ggml}/CMakeLists.txt lines REGEX "^set\\(GGML_VERSION_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" numbers "${lines}")
list(JOIN numbers . version)
set(commit "")
if(EXISTS ${LLAMA_CPP}/.git)
    execute_process(COMMAND git -C ${LLAMA_CPP} rev-parse HEAD OUTPUT_VARIABLE commit
                    OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
find_package(Threads REQUIRED)

add_library(nibble-llama MODULE buffer.cpp load.cpp multiply.cpp weights.cpp)
target_include_directories(nibble-llama PRIVATE ../../include)
target_include_directories(nibble-llama SYSTEM PRIVATE ${ggml}/include ${ggml}/src
                                                       ${ggml}/src/ggml-cpu)
target_compile_options(nibble-llama PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
set_source_files_properties(load.cpp PROPERTIES COMPILE_DEFINITIONS
                            "BUILT_FOR_VERSION=\"${version}\";BUILT_FOR_COMMIT=\"${commit}\"")

# ggml's functions are the host program's, and are bound late, since a preloaded library also meets
# programs that have none.
target_link_libraries(nibble-llama PRIVATE ${NIBBLE_BUILD}/libnibble.so ${CMAKE_DL_LIBS}
                                           Threads::Threads)
target_link_options(nibble-llama PRIVATE LINKER:-z,lazy LINKER:-z,nodelete)
set_target_properties(nibble-llama PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${NIBBLE_BUILD}
                      BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN)
