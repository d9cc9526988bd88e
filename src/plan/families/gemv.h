/* What a launch and a layer need of the gemv family, beyond its record. */
#ifndef NIB_PLAN_FAMILIES_GEMV_H
#define NIB_PLAN_FAMILIES_GEMV_H

#include "plan/plan.h"

/* `blocks` share each group of `group_slots` slots. */
typedef struct gemv_grid {
    int64_t groups, blocks;
    int group_slots;
} gemv_grid;

gemv_grid gemv_grid_of(const gemm_problem *problem, int64_t m);

/* For moe/gemv_sum.cu, on a layer's down weights. Its ring holds a whole token's, if there is room
 * beside a block of gate_up's. False unless the gemv kernels can take both. */
bool gemv_sum_plan(const gemm_problem *gate_up, const gemm_problem *down, int top_k,
                   gemm_plan *plan, kernel_spec *spec);
gemv_grid gemv_sum_grid(const gemm_problem *down, int64_t tokens, int top_k);

/* gemv_args's slot_clocks. It is 0 unless the grid is one token's, and starts all at once. */
unsigned gemv_sum_delay(const gemm_problem *gate_up, gemv_grid grid);

#endif
