#include "format/gguf.h"

#include "base/base.h"
#include "format/codec.h"

#include <float.h>

const int8_t gguf_levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                1,    13,   25,  38,  53,  69,  89,  113};

/* One description of each layout serves both directions: fields move from a block into a zeroed
 * run, or from a run into a block. */
typedef struct transfer {
    uint8_t *block;
    bool writing;
} transfer;

/* `width` bits, at `shift` in byte `at` of the block and at `place` in the value. */
static inline void move_bits(transfer t, int at, int shift, int width, uint8_t *value, int place) {
    int mask = (1 << width) - 1;
    if (t.writing)
        t.block[at] =
            (uint8_t)((t.block[at] & ~(mask << shift)) | (*value >> place & mask) << shift);
    else
        *value |= (uint8_t)((t.block[at] >> shift & mask) << place);
}

static inline void move_bytes(transfer t, int at, void *value, size_t bytes) {
    memcpy(t.writing ? t.block + at : value, t.writing ? value : t.block + at, bytes);
}

/* The same field of `count` adjacent bytes. */
static inline void move_plane(transfer t, int at, int shift, int width, uint8_t *codes, int place,
                              int count) {
    for (int i = 0; i < count; i++)
        move_bits(t, at + i, shift, width, &codes[i], place);
}

/* 16 bytes whose low nibbles are the first half of the run. */
static inline void move_halves(transfer t, int at, uint8_t *codes) {
    move_plane(t, at, 0, 4, codes, 0, 16);
    move_plane(t, at, 4, 4, codes + 16, 0, 16);
}

/* Q4_K and Q5_K keep eight 6-bit scales and eight 6-bit minima in bytes 4 to 15. */
static inline void move_k_header(transfer t, int j, gguf_run *run) {
    move_bytes(t, 0, &run->d, 2);
    move_bytes(t, 2, &run->dmin, 2);
    uint8_t *fields[2] = {(uint8_t *)&run->scales[0], &run->minimum};
    for (int field = 0; field < 2; field++) {
        int at = 4 + 4 * field + j % 4;
        if (j < 4) {
            move_bits(t, at, 0, 6, fields[field], 0);
        } else {
            move_bits(t, 8 + j, 4 * field, 4, fields[field], 0);
            move_bits(t, at, 6, 2, fields[field], 4);
        }
    }
}

/* Run `j` of a block. */
static inline __attribute__((always_inline)) void move_run(transfer t, nib_format format, int j,
                                                           gguf_run *run) {
    move_bytes(t, format == NIB_Q6_K ? 208 : 0, &run->d, 2);
    switch (format) {
    case NIB_Q2_0:
        for (int i = 0; i < GGUF_RUN; i++)
            move_bits(t, 2 + 8 * j + i / 4, 2 * (i % 4), 2, &run->codes[i], 0);
        break;
    case NIB_Q5_0:
        move_halves(t, 6, run->codes);
        for (int i = 0; i < GGUF_RUN; i++)
            move_bits(t, 2 + i / 8, i % 8, 1, &run->codes[i], 4);
        break;
    case NIB_Q8_0:
    case NIB_Q8_1:
        move_bytes(t, format == NIB_Q8_0 ? 2 : 4, run->codes, GGUF_RUN);
        break;
    case NIB_Q4_K:
        move_k_header(t, j, run);
        move_plane(t, 16 + 32 * (j / 2), 4 * (j % 2), 4, run->codes, 0, GGUF_RUN);
        break;
    case NIB_Q5_K:
        move_k_header(t, j, run);
        move_plane(t, 48 + 32 * (j / 2), 4 * (j % 2), 4, run->codes, 0, GGUF_RUN);
        move_plane(t, 16, j, 1, run->codes, 4, GGUF_RUN);
        break;
    case NIB_Q6_K:
        move_plane(t, 64 * (j / 4) + 32 * (j % 2), 4 * (j / 2 % 2), 4, run->codes, 0, GGUF_RUN);
        move_plane(t, 128 + 32 * (j / 4), 2 * (j % 4), 2, run->codes, 4, GGUF_RUN);
        move_bytes(t, 192 + 2 * j, run->scales, 2);
        break;
    case NIB_IQ4_XS:
        move_halves(t, 8 + 16 * j, run->codes);
        move_bits(t, 4 + j / 2, 4 * (j % 2), 4, (uint8_t *)&run->scales[0], 0);
        move_bits(t, 2 + j / 4, 2 * (j % 4), 2, (uint8_t *)&run->scales[0], 4);
        break;
    default: /* Q4_0 and IQ4_NL */
        move_halves(t, 2, run->codes);
    }
}

/* What a stored scale exceeds its value by. A type with no such field reads it as 0. */
static int scale_bias(nib_format format) {
    return format == NIB_IQ4_XS ? 32 : format_get(format)->block == 256 ? 0 : -1;
}

gguf_run gguf_read_run(nib_format format, const uint8_t *row, int64_t index) {
    const format_info *info = format_get(format);
    int runs = info->block / GGUF_RUN;
    gguf_run run = {0};
    move_run((transfer){(uint8_t *)row + index / runs * info->block_bytes, false}, format,
             (int)(index % runs), &run);
    if (format != NIB_Q6_K)
        run.scales[0] = run.scales[1] = (int8_t)(run.scales[0] - scale_bias(format));
    return run;
}

void gguf_write_run(nib_format format, uint8_t *row, int64_t index, const gguf_run *run) {
    const format_info *info = format_get(format);
    int runs = info->block / GGUF_RUN;
    gguf_run stored = *run;
    stored.scales[0] = (int8_t)(stored.scales[0] + scale_bias(format));
    move_run((transfer){row + index / runs * info->block_bytes, true}, format, (int)(index % runs),
             &stored);
}

void gguf_decode(nib_format format, const uint8_t *row, int64_t col, int count, double *values) {
    for (int64_t end = col + count; col < end;) {
        gguf_run run = gguf_read_run(format, row, col / GGUF_RUN);
        double d = f16_decode(run.d), offset = (double)f16_decode(run.dmin) * run.minimum;
        for (int64_t i = col % GGUF_RUN; i < GGUF_RUN && col < end; i++, col++) {
            int integer = run.scales[i / 16] * gguf_integer(format, run.codes[i]);
            *values++ = d * integer - offset;
        }
    }
}

/* ggml's reference: d = amax / 127 in FP32, and elements x * (1 / d) with ties away from zero. The
 * stored sum is d times the sum of the elements. */
void q8_1_encode(const float values[GGUF_RUN], uint8_t *block) {
    float amax = 0;
    for (int i = 0; i < GGUF_RUN; i++)
        amax = !isfinite(values[i]) ? NAN : fabsf(values[i]) > amax ? fabsf(values[i]) : amax;
    float d = amax / 127, inverse = 1 / d;
    int sum = 0;
    for (int i = 0; i < GGUF_RUN; i++) {
        int element = d >= FLT_MIN ? (int)roundf(values[i] * inverse) : 0;
        block[4 + i] = (uint8_t)element;
        sum += element;
    }
    float_store(block, 0, NIB_F16, d);
    float_store(block, 1, NIB_F16, (float)sum * d);
}
