#include "plan/prefetch.h"

static int64_t bytes_per_ns(const gemm_problem *p) {
    return (int64_t)(1e-9 * p->profile->bytes_per_second);
}

/* The pass cannot end until it has asked for all of it, so more would hold up the multiplication.
 */
weight_prefetch prefetch_under_input_pass(const gemm_problem *p, const gemm_plan *plan,
                                          int64_t row_tiles, const void *packed) {
    enum { MOST_NS = 1600, MOST_PERCENT = 45, BLOCKS = 32 };
    const packed_layout *w = &p->packing;
    if (!(p->profile->has & HAS_BULK_PREFETCH) || p->desc->experts > 1 || row_tiles > 1)
        return (weight_prefetch){0};
    int64_t parts = plan->split_k, chunks = plan->k_per_split / w->chunk_k;
    int64_t bytes = min_i64(w->slice_bytes * MOST_PERCENT / 100, MOST_NS * bytes_per_ns(p));
    int64_t last_part_bytes = (w->chunks - (parts - 1) * chunks) * w->chunk_bytes;
    bytes = min_i64(bytes / (w->tiles * parts), last_part_bytes) / 16 * 16;
    return (weight_prefetch){
        .weights = packed,
        .tile_stride = w->chunks * w->chunk_bytes,
        .part_stride = chunks * w->chunk_bytes,
        .runs = (unsigned)(w->tiles * parts),
        .parts = (unsigned)parts,
        .bytes = (unsigned)bytes,
        .blocks = bytes ? BLOCKS : 0,
    };
}

/* As much as memory delivers before the multiplication asks for its weights. */
expert_prefetch prefetch_under_routing(const gemm_problem *p, int64_t m, const void *packed) {
    enum { MOST_SLOTS = 64, ROUTING_NS = 2500 };
    if (!(p->profile->has & HAS_BULK_PREFETCH) || p->options->layout != NIB_INDEXED ||
        m > MOST_SLOTS)
        return (expert_prefetch){0};
    int64_t slice_bytes = p->packing.slice_bytes, experts = min_i64(m, p->desc->experts);
    int64_t each = min_i64(ROUTING_NS * bytes_per_ns(p) / experts, slice_bytes);
    return (expert_prefetch){packed, slice_bytes, (int)(each / ROUTE_PREFETCH_BLOCKS / 16 * 16)};
}

/* A larger prefetch delays all else that a block needs in order to start. */
int prefetch_at_start(const gemm_problem *p, const gemm_plan *plan, int64_t column_tiles) {
    enum { LEAST_PREFETCH_NS = 700, MOST_PREFETCH_NS = 1150 };
    int64_t readers = min_i64(column_tiles * plan->cluster_n * plan->split_k,
                              (int64_t)p->profile->multiprocessors * plan->ctas_per_sm);
    int64_t bytes = min_i64(p->packing.slice_bytes / 4, MOST_PREFETCH_NS * bytes_per_ns(p));
    bytes = max_i64(bytes, LEAST_PREFETCH_NS * bytes_per_ns(p));
    return (int)(bytes / (readers * plan->tiling.block_n / 16) / 16 * 16);
}
