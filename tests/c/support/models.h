/* Small checkpoints whose layers the reader has to gather, join and convert. */
#ifndef NIB_TEST_MODELS_H
#define NIB_TEST_MODELS_H

#include "nibble_io.h"

/* Each writes scratch files, and returns the path to open. */
const char *put_gptq_folder(void);
const char *put_split_gguf(void);

/* Of the values of every layer, gathered ones included, and of why others cannot be loaded. */
nib_status model_digest(const nib_model *model, uint64_t *digest);

#endif
