/* What the libFuzzer targets share: a scratch model folder, and a caller that reads all of it. */
#ifndef NIB_FUZZ_HARNESS_H
#define NIB_FUZZ_HARNESS_H

#include <stddef.h>
#include <stdint.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Files last until the next read_model. */
void put_file(const char *name, const uint8_t *data, size_t size);

/* Writes a safetensors file from lines of "name dtype extent...", an empty line, and bytes that are
 * repeated as the data. A mutated listing is still a sound container, and so reaches the layers. */
void put_listed_tensors(const char *name, const uint8_t *data, size_t size);

/* Opens a file, or the folder if `name` is "". Aborts if the library contradicts itself. */
void read_model(const char *name);

#endif
