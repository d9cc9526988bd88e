/* The planner: a pure function from a problem, a GPU's profile and constraints to ranked plans. */
#ifndef NIB_PLAN_H
#define NIB_PLAN_H

#include "plan/packing.h"
#include "plan/prepared.h"

typedef struct profile {
    nib_target target;
    int multiprocessors;
    int smem_per_block, smem_per_sm; /* bytes */
    double bytes_per_second, flops;  /* nominal; the latter dense 16-bit */
} profile;

/* The target's reference GPU; NULL if it has no kernels. */
const profile *profile_of(nib_target target);

static inline bool has_dependent_launch(nib_target target) { return target >= NIB_SM90; }

/* All that a compiled main loop depends on, beside the weights' description and the options. */
typedef struct gemm_tiling {
    nib_kernel kernel;
    int operand;
    int block_m, block_n, block_k;
    int warps_n, warps_k;                       /* mma.sync kernels; a dot kernel's parts of K */
    int consumer_registers, producer_registers; /* wgmma */
    int heights;                                /* wgmma: see sm90/heights.h */
    int tmem_columns, accumulators, buffers;    /* tcgen05 */
    int threads, most_ctas_per_sm;              /* as registers allow */
    int header_bytes, staging_bytes, stage_bytes;
    int partial_bytes; /* the sums of warps that split K, which reuse the stages */
} gemm_tiling;

typedef struct gemm_plan {
    gemm_tiling tiling;
    int stages, split_k, cluster_n;
    int ctas_per_sm, smem_bytes;
    int spare_offset; /* in shared memory, of the output staging or a K split's inbox */
    int64_t k_per_split;
    int split_share; /* the 16 x 8 fragments of a tile that each block of a K split finishes */
    double microseconds;
} gemm_plan;

enum { MAX_STAGES = 16, MAX_GRID_Y = 65535 };

typedef struct gemm_problem {
    const nib_weights_desc *desc;
    const nib_options *options;
    const profile *profile;
    packed_layout packing;
} gemm_problem;

gemm_problem problem_of(const nib_weights_desc *desc, const nib_options *options,
                        const profile *gpu);

/* Fills in the rest of a tiling from its kernel, operand and block sizes, or says why there is no
 * such tiling. */
nib_status tiling_complete(const gemm_problem *problem, gemm_tiling *tiling);

int stage_weight_bytes(const gemm_problem *problem, const gemm_tiling *tiling);

/* Of one token's operands. */
static inline int stage_row_bytes(const gemm_tiling *tiling) {
    return tiling->block_k * OPERAND_BITS(tiling->operand) / 8;
}

/* Of one token's output, as the wgmma kernel stages it. */
static inline int staged_row_bytes(const gemm_problem *problem, const gemm_tiling *tiling) {
    return tiling->block_n * (problem->desc->halves ? 1 : 2);
}

/* Persistent kernels, whose activations come by TMA. */
static inline bool uses_tma(const gemm_tiling *tiling) {
    return tiling->kernel == NIB_KERNEL_WGMMA || tiling->kernel == NIB_KERNEL_TCGEN05;
}

/* Whether TMA loads just the last tile's rows. With experts, the host does not know how many. */
static inline bool trims_last_tile(const gemm_problem *problem, const gemm_tiling *tiling) {
    return tiling->kernel == NIB_KERNEL_WGMMA && problem->desc->experts == 1;
}

/* Kernels with a block to each tile, and a pipeline whose depth is compiled in. */
static inline bool uses_pipeline(const gemm_tiling *tiling) {
    return tiling->kernel == NIB_KERNEL_PORTABLE || tiling->kernel == NIB_KERNEL_SCALED;
}

static inline bool is_dot(nib_kernel family) {
    return family == NIB_KERNEL_DOT || family == NIB_KERNEL_DOT_TILED;
}

/* Kernels that serve where no other does. */
static inline bool is_fallback(nib_kernel family) {
    return family == NIB_KERNEL_PORTABLE || family == NIB_KERNEL_GENERAL || is_dot(family);
}

/* Those that the no_native option turns off, and that are checked before their first use. */
static inline bool is_native(nib_target target, nib_kernel family) {
    return target >= NIB_SM100 && !is_fallback(family);
}

/* How a plan reads its activations. */
prepared_form prepared_form_of(const gemm_problem *problem, const gemm_tiling *tiling);
bool needs_input_pass(const gemm_problem *problem, const gemm_tiling *tiling);
bool has_x_group_scales(const gemm_problem *problem, const gemm_tiling *tiling);

/* Whether some rows of activations may not fit the operand type, and go to the general kernel. */
bool has_wide_rows(const gemm_problem *problem, const gemm_tiling *tiling);

/* `m` as in nib_run_args. */
double estimate_microseconds(const gemm_problem *problem, const gemm_plan *plan, int64_t m);

typedef struct plan_list {
    gemm_plan *plans;
    int count;
} plan_list;

/* Every legal plan, whatever M, with those of one kernel together. Fails, with the reason, if there
 * is none. The caller frees list->plans. */
nib_status plans_list(const gemm_problem *problem, plan_list *list);

/* Estimates each plan for `m` rows, and sorts them best first. */
void plans_rank(const gemm_problem *problem, plan_list *list, int64_t m);

void plan_describe(const gemm_problem *problem, const gemm_plan *plan, nib_plan *described);

#endif
