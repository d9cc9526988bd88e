/* The planner: a pure function from a problem, a GPU's profile and constraints to ranked plans. */
#ifndef NIB_PLAN_H
#define NIB_PLAN_H

#include "plan/family.h"
#include "plan/packing.h"
#include "plan/prepared.h"
#include "plan/profile.h"

/* All that a compiled main loop depends on, beside the weights' description and the options. */
typedef struct gemm_tiling {
    const kernel_family *family;
    int operand;
    int block_m, block_n, block_k;
    int warps_n, warps_k;                       /* mma.sync kernels; a dot kernel's parts of K */
    int consumer_registers, producer_registers; /* wgmma */
    int heights;                                /* wgmma: see sm90/heights.h */
    int piece_rows; /* if set, it multiplies only the pieces that have rows */
    int tmem_columns, sums_shift, buffers; /* tcgen05 */
    int threads, most_ctas_per_sm;         /* as registers allow */
    int header_bytes, staging_bytes, stage_bytes;
    int staged_rows;     /* of a tile's output, that TMA stores from the staging */
    int box_rows;        /* of those, in one box */
    int split_fragments; /* that stay together in a K split, or NO_SPLIT; 0 means 1 */
    int partial_bytes;   /* the sums of warps that split K, which reuse the stages */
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

enum { MAX_STAGES = 16, MAX_SPLIT = 8, NO_SPLIT = -1, MAX_GRID_Y = 65535 };

typedef struct fitted_costs fitted_costs;
extern const fitted_costs h100_costs;

typedef struct gemm_problem {
    const nib_weights_desc *desc;
    const nib_options *options;
    const profile *profile;
    packed_layout packing;
    const fitted_costs *costs;
} gemm_problem;

static inline gemm_problem problem_of(const nib_weights_desc *desc, const nib_options *options,
                                      const profile *device) {
    return (gemm_problem){desc, options, device, packing_of(desc), &h100_costs};
}

static inline int stage_weight_bytes(const gemm_problem *p, const gemm_tiling *t) {
    const packed_layout *w = &p->packing;
    int unit_bytes = 128 * w->bits, chunks = t->block_k / w->chunk_k;
    return t->block_n / 16 * (chunks ? chunks * w->chunk_bytes : w->chunk_bytes - unit_bytes);
}

/* Of one token's operands. */
static inline int stage_row_bytes(const gemm_tiling *tiling) {
    return tiling->block_k * OPERAND_BITS(tiling->operand) / 8;
}

/* Of one token's output, as it is staged for TMA. */
static inline int staged_row_bytes(const gemm_problem *problem, const gemm_tiling *tiling) {
    return tiling->block_n * (problem->desc->halves ? 1 : 2);
}

static inline bool uses_tma(const gemm_tiling *t) { return t->family->grid == GRID_PERSISTENT; }

static inline bool routes_itself(const gemm_tiling *t) { return t->family->grid == GRID_SLOTS; }

/* Whether a kernel must first sort the rows of X by expert, because TMA is to load them. */
static inline bool needs_gather_pass(const gemm_problem *problem, const gemm_plan *plan) {
    return problem->options->layout == NIB_INDEXED && uses_tma(&plan->tiling) &&
           (!plan->tiling.family->gathers || plan->cluster_n > 1);
}

static inline bool splits_in_memory(const gemm_plan *plan) {
    return plan->split_k > 1 && plan->tiling.family->splits_in_memory;
}

/* The blocks of a cluster that split K. */
static inline int cluster_k(const gemm_plan *plan) {
    return splits_in_memory(plan) ? 1 : plan->split_k;
}

/* Whether TMA loads just the last tile's rows. With experts, the host does not know how many. */
static inline bool trims_last_tile(const gemm_problem *problem, const gemm_tiling *tiling) {
    return tiling->family->trims && problem->desc->experts == 1;
}

/* Whether a cluster shares its loads of weights in place of tokens. That is faster where they are
 * bare, but it needs pairs of row tiles with the same weights. */
static inline bool shares_weights(const gemm_problem *problem, const gemm_plan *plan, int64_t m) {
    const gemm_tiling *t = &plan->tiling;
    return t->family->bare_weights && plan->cluster_n == 2 &&
           problem->options->layout == NIB_DENSE && (m + t->block_m - 1) / t->block_m % 2 == 0;
}

/* Whether the weights' float scales are of a type that 16-bit operands take in two parts. */
static inline bool has_split_scales(const gemm_problem *p, const gemm_tiling *t) {
    nib_format own_type = t->operand == OPERAND_BF16 ? NIB_BF16 : NIB_F16;
    return OPERAND_BYTES(t->operand) == 2 && p->packing.scale_type &&
           p->packing.scale_type != own_type && !format_is_gguf(p->desc->weights.format);
}

/* Whether those multiply each group's sums instead, which takes a short tile fewer instructions. A
 * stage of wgmma's must then be one group. */
static inline bool scales_late(const gemm_problem *p, const gemm_tiling *t) {
    return has_split_scales(p, t) && p->packing.group == 128 && !p->options->batch_invariant &&
           t->block_m <= t->family->late_scale_rows && (!uses_tma(t) || t->block_k == 128);
}

/* Those that the no_native option turns off, and that are checked before their first use. */
static inline bool is_native(const gemm_problem *problem, const kernel_family *family) {
    return problem->profile->has & HAS_UNPROVEN_KERNELS && !family->fallback;
}

/* As nib_plan gives it. */
const char *route_name(int operand);

/* The widest range of weights that its route holds. */
int range_held(const gemm_problem *problem, const gemm_tiling *tiling);

/* How a plan reads its activations. */
prepared_form prepared_form_of(const gemm_problem *problem, const gemm_tiling *tiling);
bool needs_input_pass(const gemm_problem *problem, const gemm_tiling *tiling);
bool has_x_group_scales(const gemm_problem *problem, const gemm_tiling *tiling);

/* Whether some rows of activations may not fit the operand type, and go to the general kernel. */
bool has_wide_rows(const gemm_problem *problem, const gemm_tiling *tiling);

static inline double estimate_microseconds(const gemm_problem *p, const gemm_plan *plan,
                                           int64_t m) {
    return plan->tiling.family->microseconds(p, plan, m);
}

typedef struct plan_list {
    gemm_plan *plans;
    int count;
} plan_list;

/* Every legal plan, whatever M, with those of one kernel together. Fails, with the reason, if there
 * is none. The caller frees list->plans. */
nib_status plans_list(const gemm_problem *problem, plan_list *list);

/* The same plan with another K split and no cluster, if that is legal. */
nib_status plan_split(const gemm_problem *problem, gemm_plan *plan, int split_k);

/* Estimates each plan for `m` rows, and sorts them best first. */
void plans_rank(const gemm_problem *problem, plan_list *list, int64_t m);

void plan_describe(const gemm_problem *problem, const gemm_plan *plan, nib_plan *described);

#endif
