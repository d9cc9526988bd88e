/* What the files that complete tilings share. */
#ifndef NIB_PLAN_TILING_H
#define NIB_PLAN_TILING_H

#include "plan/plan.h"

nib_status refuse_tile(const gemm_tiling *tiling, const char *rule);
nib_status check_registers(const gemm_tiling *tiling, int need, int limit);

/* Of the epilogue's table. */
int table_bytes(const gemm_tiling *tiling);

/* For one tile's packed words, and its scales before and after decoding. */
int packed_registers(const gemm_problem *problem);

/* In a stage; 0 unless the multiplier applies them. */
int token_scale_bytes(const gemm_problem *problem, const gemm_tiling *tiling);

nib_status complete_tcgen05(const gemm_problem *problem, gemm_tiling *tiling);
nib_status complete_dot(const gemm_problem *problem, gemm_tiling *tiling);

/* A dot kernel's time for so many tiles of so many tokens. */
double dot_microseconds(const gemm_problem *problem, const gemm_plan *plan, double row_tiles,
                        double tokens);

#endif
