/* A kernel family: one main loop, and all that the planner and a launch know of it. Each has its
 * record in families/. */
#ifndef NIB_PLAN_FAMILY_H
#define NIB_PLAN_FAMILY_H

#include "plan/kernel_spec.h"

struct gemm_problem;
struct gemm_tiling;
struct gemm_plan;

typedef enum multiplier_kind {
    BY_TENSOR_CORES,
    BY_MULTIPLY_ADDS, /* in FP32, on stages like the tensor cores' */
    BY_DOT_PRODUCTS,
    BY_FP32, /* element by element, from memory */
} multiplier_kind;

typedef enum grid_kind {
    GRID_ROWS_BY_COLUMNS, /* a block to each tile, with columns along y */
    GRID_BANDED,          /* a block to each tile, in the order of banded_position */
    GRID_PERSISTENT,      /* as many blocks as fit, each fed by TMA for tile after tile */
    GRID_SLOTS,           /* blocks share out the slots, from ids that they read themselves */
} grid_kind;

typedef struct kernel_family {
    nib_kernel kernel;
    const char *name, *source, *entry;
    unsigned needs; /* a profile's HAS_ bit, or 0 */
    bool fallback;  /* it serves only where no family before it does */
    multiplier_kind multiplier;
    grid_kind grid;
    bool compiles_stages;  /* their number, which is otherwise a run-time value */
    bool claims_sm;        /* a deep ring keeps other blocks off its multiprocessor */
    bool trims;            /* it loads neither rows past a short tile nor columns past K */
    bool bare_weights;     /* a stage holds their codes alone, a unit after another */
    bool splits_in_memory; /* a K split goes through the workspace, and not through a cluster */
    bool halves_chunks;    /* a stage may hold one of a chunk's two units */
    int late_scale_rows;   /* the tallest tile that may apply group scales to its sums */
    bool gathers;          /* a persistent block that shares no loads reads indexed rows */

    /* The values to try where there is no constraint. Each list ends with 0, and an empty one
     * stands for 1, as does a `most` of 0. */
    int block_m[11], block_n[10], block_k[4], split_k[7], cluster_n[3];
    int most_split_k, most_cluster_n, least_stages, most_stages;

    /* Chooses the OPERAND_ type, or says why the family cannot take the problem. */
    nib_status (*route)(const struct gemm_problem *, struct gemm_tiling *);
    /* Fills in the resources of a tiling with its block sizes, or says why there is no such tiling.
     * The kernel asserts the same sizes. */
    nib_status (*complete)(const struct gemm_problem *, struct gemm_tiling *);
    /* For each of `ctas` blocks on a multiprocessor. NULL if that is always most_stages. */
    int (*useful_stages)(const struct gemm_problem *, const struct gemm_plan *, int ctas);
    /* Optional. Adds the constraints under which every tile sums in one order. */
    void (*fix_order)(const struct gemm_problem *, nib_options *);
    /* Optional. Adds the macros that only this family's source reads. */
    void (*define)(const struct gemm_problem *, const struct gemm_tiling *, kernel_spec *);
    /* `m` as in nib_run_args. */
    double (*microseconds)(const struct gemm_problem *, const struct gemm_plan *, int64_t m);
} kernel_family;

extern const kernel_family stream_family, stream_blocks_family, wgmma_ss_family, wgmma_family,
    tcgen05_family, scaled_family, portable_family, dot_family, dot_tiled_family, fma_family,
    general_family, gemv_family;

/* Whether whole chunks of weights, and tokens in the prepared form, pass through shared memory. */
static inline bool stages_operands(const kernel_family *family) {
    return family->multiplier == BY_TENSOR_CORES || family->multiplier == BY_MULTIPLY_ADDS;
}

/* NULL unless it is a GPU's kernel. */
const kernel_family *family_of(nib_kernel kernel);

#endif
