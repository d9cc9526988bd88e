/* Arguments of the mixture-of-experts kernels. Valid as C and as CUDA C. */
#ifndef NIB_KERNEL_MOE_ARGS_H
#define NIB_KERNEL_MOE_ARGS_H

#include "routing/args.h"

enum {
    MOE_ROW_THREADS = 512, /* at most, in the kernels where a block takes one token */
    /* The gather kernel can sort this many slots itself, and choose for a token in each warp. */
    MOE_FEW_SLOTS = 1024,
    MOE_FEW_TOKENS = MOE_ROW_THREADS / 32,
    MOE_PREFETCH_BLOCKS = 32,
};

/* The caller's rows, X or Y, which may have any alignment and end anywhere. */
typedef struct moe_token_rows {
    unsigned char *data;
    long long stride, bytes;
    int aligned; /* every row to 16 bytes */
} moe_token_rows;

/* A part of each token's row, such as its scales, that is gathered byte by byte. */
typedef struct moe_byte_array {
    const unsigned char *from;
    unsigned char *to;
    long long from_stride, to_stride;
    unsigned bytes;
} moe_byte_array;

enum { MOE_BYTE_ARRAYS = 4 };

/* The start of each chosen expert's packed weights, to be brought into L2. */
typedef struct moe_prefetch {
    const unsigned char *weights;
    long long slice_bytes;
    int share; /* bytes for each of MOE_PREFETCH_BLOCKS blocks, a multiple of 16 */
} moe_prefetch;

/* Rows in the workspace are aligned to 16 bytes, and padded to a multiple of that. */
typedef struct moe_gather_args {
    moe_routing_args routing;
    moe_token_rows x;
    unsigned char *gathered;
    long long gathered_stride;
    int x_type, weighted;
    tile_table tables[2];  /* of the two multiplications, for a block past the last token */
    moe_prefetch prefetch; /* for the blocks past that */
    moe_byte_array by_bytes[MOE_BYTE_ARRAYS];
} moe_gather_args;

typedef struct moe_sum_args {
    const int *positions;
    const float *weights; /* optional */
    const unsigned char *results;
    long long results_stride;
    moe_token_rows y;
    int top_k;
    moe_token_rows residual; /* of no bytes if there is none */
} moe_sum_args;

#endif
