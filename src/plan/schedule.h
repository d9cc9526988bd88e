/* A plan for every M, drawn from few enough tilings that they compile quickly. */
#ifndef NIB_PLAN_SCHEDULE_H
#define NIB_PLAN_SCHEDULE_H

#include "plan/plan.h"

enum { MAX_VARIANTS = 24, BUCKETS = 161 };

typedef struct plan_schedule {
    gemm_plan variants[MAX_VARIANTS]; /* no two compile to the same kernel */
    int variant_count;
    gemm_plan plans[BUCKETS];
    int variant_of[BUCKETS];
    bool tuned[BUCKETS];
    int bucket_count;          /* as options->max_m needs */
    int64_t most_partial_rows; /* of any bucket */
} plan_schedule;

/* Row counts are planned in buckets, each for its largest. */
int bucket_of(int64_t m);
int64_t bucket_rows(int bucket);

/* The rows of partial sums that a plan keeps in the workspace. */
static inline int64_t partial_rows(const gemm_plan *plan, int64_t m) {
    return splits_in_memory(plan) ? plan->split_k * round_up(m, 8) : 0;
}

bool same_kernel(const gemm_plan *a, const gemm_plan *b);

/* `list` is in the order that plans_list gives, with any plans left out. A bucket takes its plan
 * from `tuned`, which points into the list, if that has one and there is room for its kernel. */
nib_status schedule_make(const gemm_problem *problem, const plan_list *list,
                         const gemm_plan *const tuned[BUCKETS], plan_schedule *schedule);

#endif
