/* How much of the weights to ask L2 for while memory would otherwise stand idle. It pays
 * only with few rows. The times were measured on an H100. */
#ifndef NIB_PLAN_PREFETCH_H
#define NIB_PLAN_PREFETCH_H

#include "input/args.h"
#include "plan/plan.h"
#include "routing/args.h"

weight_prefetch prefetch_under_input_pass(const gemm_problem *problem, const gemm_plan *plan,
                                          int64_t row_tiles, const void *packed);
expert_prefetch prefetch_under_routing(const gemm_problem *problem, int64_t m, const void *packed);

/* gemm_args's prefetch_bytes, for a single tile of rows. */
int prefetch_at_start(const gemm_problem *problem, const gemm_plan *plan, int64_t column_tiles);

#endif
