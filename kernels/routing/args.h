/* Arguments of the kernels that turn logits into ids, ids into rows sorted by expert, and those
 * into tiles. Valid as C and as CUDA C. */
#ifndef NIB_KERNEL_ROUTING_ARGS_H
#define NIB_KERNEL_ROUTING_ARGS_H

#include "common/args.h"

enum {
    GATHER_THREADS = 128,
    ROUTE_MAX_THREADS = 1024,
    MOE_CHOOSE_THREADS = 256,
    MOE_SORT_THREADS = 1024
};
enum { ROUTE_INDEXED = 1, ROUTE_CONTIGUOUS = 2, ROUTE_MASKED = 3 };

typedef struct tile_table {
    int *count; /* followed by the number of routed rows */
    row_tile *tiles;
    int block_m, capacity;
} tile_table;

typedef struct route_args {
    const void *ids; /* or offsets, or counts */
    const int *expert_map;
    tile_table table;
    int *order;
    int layout, wide_ids, expert_map_size, experts, m;
    int beside_input_pass; /* the previous kernel is that, and all before it have ended */
} route_args;

/* Row p of `to` becomes row order[p] / top_k of `from`, for each routed row. */
typedef struct gather_args {
    const unsigned char *from;
    unsigned char *to;
    const int *order, *routed_rows;
    long long from_stride, row_bytes;
    int top_k;
} gather_args;

/* Slot s is choice s % top_k of token s / top_k, and top_k is at most a warp. */
typedef struct moe_routing_args {
    const unsigned char *logits; /* set while the choice is still to be made */
    long long logits_stride;
    int *chosen_ids;
    float *chosen_weights;
    int logits_type, logit_count, softmax_before;

    int wide_ids;
    const void *ids;
    const float *weights; /* optional */
    const int *expert_map;
    int expert_map_size, experts, tokens, top_k;

    int *offsets;   /* [experts + 1] */
    int *positions; /* of each slot; -1 if it has no local expert */
} moe_routing_args;

#endif
