/* The scalar quantisers, which define the bytes that every back end writes. */
#ifndef NIB_QUANTIZE_H
#define NIB_QUANTIZE_H

#include "format/matrix.h"

/* Produces the values to quantise. It may be asked for the same ones twice. */
typedef struct value_source {
    void (*read)(void *context, int64_t row, int64_t col, int count, float *values);
    void *context;
} value_source;

/* Writes the rows of `to` that share block scales with `row`, which is the first of them. Of the
 * GGUF types, only Q8_1 has a quantiser. */
void quantize_rows(const value_source *source, const nib_matrix *to, const nib_quantizer_desc *desc,
                   int64_t row);

#endif
