/* For fit.py: the cost model with any values of its fitted constants, over many kept plans. */
#include "api/handles.h"
#include "plan/cost.h"

#include <stdlib.h>

typedef struct kept_plan {
    nib_weights_desc desc;
    nib_options options;
    gemm_problem problem;
    gemm_plan plan;
    int64_t m;
} kept_plan;

NIB_API size_t kept_plan_size(void) { return sizeof(kept_plan); }

/* `options` constrain every dimension, so that there is one plan. */
NIB_API nib_status keep_plan(const nib_weights_desc *desc, const nib_options *options, int64_t m,
                             kept_plan *kept) {
    NIB_TRY(weights_desc_intake(desc, &kept->desc));
    NIB_TRY(options_intake(&kept->desc, options, &kept->options));
    kept->problem = problem_of(&kept->desc, &kept->options, profile_of(desc->target));
    plan_list list;
    NIB_TRY(plans_list(&kept->problem, &list));
    kept->plan = list.plans[0];
    kept->m = m;
    free(list.plans);
    return NIB_OK;
}

NIB_API void estimate_all(const fitted_costs *costs, kept_plan *kept, int count, double *times) {
    for (int i = 0; i < count; i++) {
        kept[i].problem.costs = costs;
        times[i] = estimate_microseconds(&kept[i].problem, &kept[i].plan, kept[i].m);
    }
}
