/* Arguments of the kernels that turn logits into ids, ids into rows sorted by expert, and those
 * into tiles. Valid as C and as CUDA C. */
#ifndef NIB_KERNEL_ROUTING_ARGS_H
#define NIB_KERNEL_ROUTING_ARGS_H

#include "common/args.h"

enum { GATHER_THREADS = 128, ROUTE_MAX_THREADS = 1024, CHOOSE_THREADS = 256 };
enum { ROUTE_INDEXED = 1, ROUTE_CONTIGUOUS = 2, ROUTE_MASKED = 3 };

/* Slot s is choice s % top_k of token s / top_k. */
typedef struct expert_ids {
    const void *ids; /* of each slot; or offsets, or counts */
    const int *expert_map;
    int wide_ids, expert_map_size, experts;
} expert_ids;

typedef struct tile_table {
    int *count; /* then a zero to draw tiles by; or NULL */
    row_tile *tiles;
    int block_m, capacity;
} tile_table;

/* top_k is at most a warp. */
typedef struct choose_args {
    const unsigned char *logits;
    long long logits_stride;
    int *chosen_ids;
    float *chosen_weights;
    int logits_type, logit_count, softmax_before, tokens, top_k;
} choose_args;

/* Block b asks L2 for the b-th `share` of bytes of each expert that has rows. */
enum { ROUTE_PREFETCH_BLOCKS = 32 };
typedef struct expert_prefetch {
    const unsigned char *weights;
    long long slice_bytes;
    int share;
} expert_prefetch;

/* Block b writes tables[b], and the places of `share` slots from b * share. */
typedef struct route_args {
    expert_ids ids;
    int layout, m, share;
    int beside_input_pass; /* the previous kernel is that, and all before it have ended */
    tile_table tables[2];
    int *order;         /* the slot at each position */
    int *positions;     /* of each slot, or -1 if it has no local expert */
    choose_args choice; /* with logits, warp t of every block first chooses token t's ids */
    expert_prefetch prefetch;
} route_args;

/* For each of m slots, row positions[s] of `to` becomes row s / top_k of `from`. */
typedef struct gather_args {
    const unsigned char *from;
    unsigned char *to;
    const int *positions;
    long long from_stride, row_bytes;
    int top_k, m;
} gather_args;

#endif
