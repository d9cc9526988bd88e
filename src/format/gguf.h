/* ggml's block types, seen as runs of 32 elements. Rows may lie at any address. */
#ifndef NIB_GGUF_H
#define NIB_GGUF_H

#include "format/format.h"

enum { GGUF_RUN = 32 };

/* value[i] = d * scales[i / 16] * gguf_integer(codes[i]) - dmin * minimum.
 * Every run of a block has the same d and dmin. Each of the two products is exact in FP32. */
typedef struct gguf_run {
    uint8_t codes[GGUF_RUN]; /* as stored, `bits` wide */
    uint16_t d, dmin;        /* F16; dmin is 0 except in Q4_K and Q5_K */
    int8_t scales[2];        /* 1 in types that have only d; they differ only in Q6_K */
    uint8_t minimum;
} gguf_run;

static inline bool gguf_has_minima(nib_format format) {
    return format == NIB_Q4_K || format == NIB_Q5_K;
}

/* The levels of IQ4_NL and IQ4_XS. */
extern const int8_t gguf_levels[16];

static inline int gguf_integer(nib_format format, uint8_t code) {
    switch (format) {
    case NIB_Q2_0:
        return code - 1;
    case NIB_Q4_0:
        return code - 8;
    case NIB_Q5_0:
        return code - 16;
    case NIB_Q6_K:
        return code - 32;
    case NIB_IQ4_NL:
    case NIB_IQ4_XS:
        return gguf_levels[code];
    default:
        return (int8_t)code;
    }
}

/* Columns 32 * index to 32 * index + 31 of a row. */
gguf_run gguf_read_run(nib_format format, const uint8_t *row, int64_t index);

/* The inverse, for weight types. It keeps the other runs' bits, so a block may start as any bytes.
 */
void gguf_write_run(nib_format format, uint8_t *row, int64_t index, const gguf_run *run);

/* Exact. */
void gguf_decode(nib_format format, const uint8_t *row, int64_t col, int count, double *values);

/* One block. A block that holds NaN or Inf gets a NaN scale and zero elements. */
void q8_1_encode(const float values[GGUF_RUN], uint8_t *block);

#endif
