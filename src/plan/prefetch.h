/* How much of the weights to ask L2 for, and when, while memory would otherwise stand idle. It pays
 * only with few rows. The times were measured on an H100. */
#ifndef NIB_PLAN_PREFETCH_H
#define NIB_PLAN_PREFETCH_H

#include "input/args.h"
#include "moe/args.h"
#include "plan/plan.h"

weight_prefetch prefetch_under_input_pass(const gemm_problem *problem, const gemm_plan *plan,
                                          int64_t row_tiles, const void *packed);
moe_prefetch prefetch_under_routing(const gemm_problem *gate_up, int64_t slots, const void *packed);

/* Sets args->pace_ns and args->prefetch_bytes. `prefetched`: the input pass has asked already. */
void time_weight_loads(const gemm_problem *problem, const gemm_plan *plan, int64_t row_tiles,
                       bool prefetched, gemm_args *args);

#endif
