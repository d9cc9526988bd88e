/* ggml's block types, seen as runs of 32 elements. Rows may lie at any address. */
#ifndef NIB_GGUF_H
#define NIB_GGUF_H

#include "format/format.h"

enum { GGUF_RUN = 32 };

/* value[i] = d * scales[i / 16] * integer(codes[i]) - dmin * minima[i / 16], over any grid's
 * divisor, as tables/formats.h explains. Every run of a block has the same d and dmin. Each product
 * is exact in FP32. */
typedef struct gguf_run {
    uint8_t codes[GGUF_RUN];
    uint16_t d, dmin; /* F16 */
    int8_t scales[2], minima[2];
} gguf_run;

/* Columns 32 * index to 32 * index + 31 of a row. */
gguf_run gguf_read_run(nib_format format, const uint8_t *row, int64_t index);

/* The inverse, for weight types with no grid or trits. It keeps the other runs' bits, so a block
 * may start as any bytes.
 */
void gguf_write_run(nib_format format, uint8_t *row, int64_t index, const gguf_run *run);

/* Exact. */
void gguf_decode(nib_format format, const uint8_t *row, int64_t col, int count, double *values);

/* One block. A block that holds NaN or Inf gets a NaN scale and zero elements. */
void q8_1_encode(const float values[GGUF_RUN], uint8_t *block);

#endif
