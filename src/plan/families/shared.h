/* What the families' records share. */
#ifndef NIB_PLAN_FAMILIES_SHARED_H
#define NIB_PLAN_FAMILIES_SHARED_H

#include "plan/cost.h"

enum { SM_REGISTERS = 65536, RING_BYTES = 16 * MAX_STAGES + 32 };

/* The fields of a family whose ring TMA fills, and of one that also multiplies with wgmma. */
#define TMA_LOOP                                                                                   \
    .grid = GRID_PERSISTENT, .claims_sm = true, .trims = true, .most_split_k = MAX_SPLIT,          \
    .least_stages = 2, .most_stages = MAX_STAGES
#define WARPGROUP_LOOP                                                                             \
    TMA_LOOP, .needs = HAS_WGMMA, .gathers = true, .cluster_n = {1, 2}, .most_cluster_n = 2

/* Sets the OPERAND_ type, or says why that cannot take the problem. */
nib_status take_route(const gemm_problem *problem, gemm_tiling *tiling, int operand);

/* For tensor cores: the pair's main route where the options allow it, or its 16-bit route. */
nib_status take_main_route(const gemm_problem *problem, gemm_tiling *tiling);
nib_status take_wide_route(const gemm_problem *problem, gemm_tiling *tiling);

nib_status refuse_tile(const gemm_tiling *tiling, const char *rule);
nib_status check_registers(const gemm_tiling *tiling, int need, int limit);

/* For a block of `warpgroups` that multiply and one that copies: its threads, and the registers
 * that each kind keeps after setmaxnreg. */
void divide_registers(gemm_tiling *tiling, int warpgroups);
void define_registers(const gemm_tiling *tiling, kernel_spec *spec);

/* Of the epilogue's table, and of any grid. */
static inline int table_bytes(const gemm_problem *p, const gemm_tiling *t) {
    int grid = stages_operands(t->family) ? p->packing.grid_bytes : 0;
    return (p->options->adds_residual ? 24 : 16) * t->block_m + 12 * t->block_n + grid;
}

/* Of the tile queue, and the tables of rows in sm90/gather_loads.cuh. */
static inline int gathering_bytes(const gemm_problem *p, const gemm_tiling *t) {
    return p->options->layout == NIB_INDEXED ? 48 + 8 * t->block_m * (1 + has_x_group_scales(p, t))
                                             : 0;
}

/* For one tile's packed words, and its scales before and after decoding. */
int packed_registers(const gemm_problem *problem);

/* The stages that keep memory busy. */
int stages_in_flight(const gemm_problem *problem, const gemm_plan *plan, int ctas);

/* Words of four block scales for each row of a stage; 0 unless the multiplier applies them. */
static inline int scale_words(const gemm_problem *p, const gemm_tiling *t) {
    return OPERAND_IS_SCALED(t->operand) ? t->block_k / (4 * p->desc->acts.group) : 0;
}

#endif
