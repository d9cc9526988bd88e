/* nibble quantize: which layers change (quantize.c), how each is quantised (compress.c), and the
 * folder's other files (sidecar.c). */
#ifndef NIBBLE_CLI_QUANTIZE_H
#define NIBBLE_CLI_QUANTIZE_H

#include "product.h"

/* A tensor of the source, and what becomes of it. */
typedef struct item {
    int64_t tensor;
    int64_t layer;         /* -1 to copy the tensor */
    stored_tensor *stored; /* its tensors in the output */
    int count;
    float largest; /* NVFP4: the magnitude that sets the tensor scale */
} item;

enum { MAX_STORED_PER_LAYER = 3 };

/* Fills item->stored. Their names are the caller's to free. */
void compress_describe(nib_encoding wanted, const nib_layer_info *layer, item *entry);

/* The layer's largest magnitude. Dies if it holds NaN or infinity. */
float compress_scan(const nib_model *model, const item *entry);

void compress_write(nib_quantizer_desc how, const nib_model *model, const item *entry, int file);

/* Writes config.json: the source's text, with the quantisation config added. */
void write_config(const char *folder, const char *source, nib_encoding wanted, json_t *ignored);

/* Takes over `value`. */
void write_json(const char *folder, const char *name, json_t *value);

/* Copies the tokenizer and the like, if `from` is a folder. */
void copy_sidecars(const char *from, const char *to);

#endif
