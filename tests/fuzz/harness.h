/* What the libFuzzer targets share: a caller that reads all of a model. */
#ifndef NIB_FUZZ_HARNESS_H
#define NIB_FUZZ_HARNESS_H

#include "../c/support/scratch.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Opens a scratch file, or the folder if `name` is "", and then clears the folder. Aborts if the
 * library contradicts itself. */
void read_model(const char *name);

#endif
