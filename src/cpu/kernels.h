/* What one instruction-set level offers. The files in simd/ are compiled once for each level. */
#ifndef NIB_CPU_KERNELS_H
#define NIB_CPU_KERNELS_H

#include "backend/epilogue.h"
#include "cpu/packing.h"

/* What the multiplier sees. One 32-bit word holds 4, 2 or 1 of these. */
typedef enum cpu_route { ROUTE_INT8, ROUTE_BF16, ROUTE_F32 } cpu_route;

enum { TILE_ROWS = 6, TASK_ROWS = 32 * TILE_ROWS };

enum { Q8_1_BYTES = 4 + BLOCK, COMMON_ZERO = 32, MAX_CHUNK_BLOCKS = 16 };

static inline int block_words(cpu_route route) { return 8 << route; }

/* A chunk is the part of K for which a decoded strip fits the first-level cache. Its sum starts
 * from zero, so that long sums of one sign keep their precision. */
static inline int chunk_blocks(cpu_route route) { return MAX_CHUNK_BLOCKS >> route; }

/* One block of X, as the kernels read it. A batch of rows lies as [chunk][row][block]. */
typedef struct input_block {
    float scale; /* int8 only */
    float sum;   /* of the first part's values, for the weights' offsets */
    /* int8 only: minus the weights' zero times the sum of the first part's elements. Weights with
     * offsets bring their own zeros, so each 16-bit half then has one part's, for a zero of 1. */
    int32_t start;
    union {
        float second_sum;     /* two parts, with offsets */
        int32_t second_start; /* two parts, without */
        int32_t common_start; /* one part, with offsets: for a zero of COMMON_ZERO */
    };
    int32_t words[];
} input_block;

static inline int64_t input_block_bytes(cpu_route route) {
    return (int64_t)sizeof(input_block) + 4 * block_words(route);
}

static inline int64_t input_chunk_bytes(cpu_route route) {
    return chunk_blocks(route) * input_block_bytes(route);
}

/* A row of X in standard form, and the column that each stored column of the weights meets. */
typedef struct input_row {
    const nib_matrix *x;
    int64_t row;
    const int32_t *order; /* NULL for the same one */
} input_row;

typedef struct weight_strip {
    const cpu_packing *packing;
    const uint8_t *panels[2]; /* the same, if the strip has only one */
} weight_strip;

/* What turns a strip's sums into columns of Y. */
typedef struct strip_epilogue {
    const strip_rows *rows;
    float bias[STRIP];
    const epilogue_params *params;
    nib_format out_type;
    int64_t first_col;
    int columns;
} strip_epilogue;

/* Bounds on the magnitudes in a row of X, zeros apart. `largest` is NaN if the row has one. */
typedef struct magnitudes {
    float least, largest;
} magnitudes;

typedef struct output_row {
    input_row input;
    int64_t y_row;
    float scale, router_weight;
    magnitudes sizes;
} output_row;

typedef struct weighted_row {
    const uint8_t *values;
    float weight;
} weighted_row;

typedef struct cpu_kernels {
    /* Writes a row's chunks `stride` bytes apart. */
    magnitudes (*convert)(const cpu_packing *p, cpu_route route, const input_row *from, uint8_t *to,
                          int64_t stride);

    /* For one row and for many. Both write every sum. Their bits agree only on the int8 route,
     * which is also the only one that streams verbatim weights. */
    void (*stream)(const weight_strip *w, cpu_route route, const uint8_t *x, float sums[STRIP]);
    void (*tiles)(const weight_strip *w, cpu_route route, const uint8_t *x, int rows,
                  float (*sums)[STRIP]);

    /* Sums that left FP32's range are redone in double precision. */
    void (*finish)(const weight_strip *w, const strip_epilogue *epilogue, const output_row *rows,
                   int count, float (*sums)[STRIP]);

    /* In place, on whole vectors: both arrays have room up to a multiple of PANEL. Only the gated
     * kinds read `ups`. */
    void (*activate)(const activation_params *activation, float *values, const float *ups,
                     int count);

    /* The bytes of q8_1_encode, from F32, BF16 or F16. */
    void (*quantize_q8_1)(const void *values, nib_format type, int64_t blocks, uint8_t *to);

    /* With fused multiply-adds, in order. The rows and the result are all of one float type. */
    void (*sum_rows)(const weighted_row *rows, int count, nib_format type, int64_t cols,
                     uint8_t *to);
} cpu_kernels;

#define KERNELS                                                                                    \
    { convert, stream, tiles, finish, activate, quantize_q8_1, sum_rows }
extern const cpu_kernels portable_kernels, avx2_kernels, avx512_kernels, avx512_vnni_kernels;

typedef struct cpu_level {
    nib_cpu_level name;
    const cpu_kernels *kernels;
    unsigned needs; /* features of the processor */
    bool has_int8_route, has_bf16_route;
} cpu_level;

/* The level in `options`, or NULL if the processor lacks it. AUTO, or no options, is its best. */
const cpu_level *cpu_level_of(const nib_options *options);

#endif
