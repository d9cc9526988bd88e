/* A folder of files that lasts as long as the process. */
#ifndef NIB_TEST_SCRATCH_H
#define NIB_TEST_SCRATCH_H

#include <stdio.h>
#include <stdlib.h>

#include "nibble.h"

#define EXPECT(condition)                                                                          \
    ((condition) ? (void)0 : (fprintf(stderr, "%s: %s\n", #condition, nib_last_error()), abort()))

/* Of the folder itself if `name` is "". It lasts until the next call. */
const char *scratch_path(const char *name);

/* Returns how many files there were. */
int scratch_clear(void);

void put_file(const char *name, const uint8_t *data, size_t size);

/* Writes a safetensors file from lines of "name dtype extent...", an empty line, and bytes that are
 * repeated as the data. A mutated listing is still a sound container, and so reaches the layers. */
void put_listed_tensors(const char *name, const uint8_t *data, size_t size);

#endif
