/* nibble quantize: which layers change (quantize.c), how each is stored (compress.c), and the
 * folder's other files (sidecar.c). */
#ifndef NIBBLE_CLI_QUANTIZE_H
#define NIBBLE_CLI_QUANTIZE_H

#include "product.h"

/* One of compressed-tensors' formats. */
typedef struct scheme {
    nib_format format;
    const char *name, *type, *strategy; /* as its config spells them */
    int bits, block;                    /* a block of 0 is one scale per row */
    const char *codes_suffix, *codes_dtype;
    const char *scales_dtype, *config_scale_dtype; /* NULL for float scales */
} scheme;

/* A tensor of the source, and what becomes of it. */
typedef struct item {
    int64_t tensor;
    int64_t layer;         /* -1 to copy the tensor */
    stored_tensor *stored; /* its tensors in the output */
    int count;
    float largest; /* NVFP4: the magnitude that sets the tensor scale */
} item;

enum { MAX_STORED_PER_LAYER = 3 };

scheme scheme_for(nib_format format);

/* Fills item->stored. Their names are the caller's to free. */
void compress_describe(const scheme *how, const nib_layer_info *layer, item *entry);

/* The layer's largest magnitude. Dies if it holds NaN or infinity. */
float compress_scan(const nib_model *model, const item *entry);

void compress_write(const scheme *how, nib_rounding rounding, const nib_model *model,
                    const item *entry, int file);

/* Writes config.json: the source's text, with the quantisation config added. */
void write_config(const char *folder, const char *source, const scheme *how, json_t *ignored);

/* Takes over `value`. */
void write_json(const char *folder, const char *name, json_t *value);

/* Copies the tokenizer and the like, if `from` is a folder. */
void copy_sidecars(const char *from, const char *to);

#endif
