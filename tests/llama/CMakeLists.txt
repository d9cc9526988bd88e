# Programs that test the plug-in against a build of llama.cpp; `make test-llama` runs them.
cmake_minimum_required(VERSION 3.22)
project(nibble_llama_tests LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)
find_package(Threads REQUIRED)

foreach(name backend_ops graphs)
    add_executable(${name} ${name}.cpp)
    target_include_directories(${name} PRIVATE ../../include ${LLAMA_CPP}/ggml/include
                                               ${LLAMA_CPP}/tests)
    target_link_directories(${name} PRIVATE ${LLAMA_BUILD}/bin)
    target_link_libraries(${name} PRIVATE ggml ggml-base ggml-cpu ${CMAKE_DL_LIBS} Threads::Threads)
endforeach()
target_link_options(backend_ops PRIVATE LINKER:--export-dynamic-symbol=nib_run)
