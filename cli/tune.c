/* nibble bench --tune: times the plans that the cost model ranks first, and records the fastest. */
#include <math.h>

#include "product.h"

enum { CANDIDATES = 24 };

static nib_options asking_for(const nib_plan *plan, nib_options options) {
    options.kernel = plan->kernel;
    options.block_m = plan->block_m;
    options.block_n = plan->block_n;
    options.block_k = plan->block_k;
    options.stages = plan->stages;
    options.split_k = plan->split_k;
    options.cluster_n = plan->cluster_n;
    return options;
}

static nib_plan fastest_plan(product *work, const nib_weights_desc *desc,
                             const nib_options *options) {
    nib_plan plans[CANDIDATES] = {{.size = sizeof *plans}};
    int32_t count, best = 0;
    check(nib_plan_list(desc, options, options->max_m, plans, CANDIDATES, &count));
    count = count < CANDIDATES ? count : CANDIDATES;
    arena host = {.target = NIB_CPU};
    nib_matrix x = random_matrix(&host, desc->acts, options->max_m, desc->k);
    double least = INFINITY;
    for (int32_t i = 0; i < count; i++) {
        label what;
        snprintf(what.text, sizeof what.text, "tuning %" PRId64 " x %" PRId64 " x %" PRId64,
                 options->max_m, desc->n, desc->k);
        progress(i, count, what.text);
        nib_options constrained = asking_for(&plans[i], *options);
        nib_status status = product_prepare(work, &constrained);
        if (status == NIB_ERROR_UNSUPPORTED) /* on this GPU, though not on the target's reference */
            continue;
        check(status);
        product_bind(work, &x);
        double microseconds = product_time(work, TIMED_CALLS);
        best = microseconds < least ? i : best;
        least = fmin(least, microseconds);
    }
    arena_free(&host);
    if (isinf(least))
        die(EXIT_BAD_INPUT, "no plan could be timed: %s", nib_last_error());
    return plans[best];
}

void bench_tune(const bench *self, const nib_weights_desc *desc, const nib_matrix *weights,
                nib_options options, int32_t rows_per_token) {
    if (!self->args->values[OPT_TUNE])
        return;
    size_t bytes;
    check(nib_packed_size(desc, &bytes));
    product *work = product_create(desc, &(nib_layer){.weights = weights},
                                   bench_copies(desc->target, (double)bytes, MAX_COPIES));
    options.range = work->range;
    for (int i = 0; i < self->size_count; i++) {
        options.max_m = self->sizes[i] * rows_per_token;
        nib_plan best = fastest_plan(work, desc, &options);
        check(nib_plan_record(desc, &options, options.max_m, &best));
    }
    product_destroy(work);
}
