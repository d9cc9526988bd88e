# libFuzzer targets, which need Clang. They hold their own copy of the reader; see harness.c.
file(GLOB io_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/io/*.c)
add_library(fuzzed_reader OBJECT EXCLUDE_FROM_ALL ${io_sources} harness.c ../c/support/scratch.c)
target_compile_definitions(fuzzed_reader PRIVATE mmap=map_on_heap munmap=unmap_from_heap)
target_link_libraries(fuzzed_reader PUBLIC nibble_objects jansson)

foreach(name safetensors config gguf)
    add_executable(fuzz_${name} EXCLUDE_FROM_ALL fuzz_${name}.c)
    target_link_libraries(fuzz_${name} PRIVATE fuzzed_reader nibble_objects)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
endforeach()
