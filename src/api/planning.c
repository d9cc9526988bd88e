/* Plans and bundles. A problem with no rows or columns is planned as the smallest that has some. */
#include "api/handles.h"

#include <stdlib.h>

static nib_status check_plan_struct(const char *name, const nib_plan *plan) {
    return check_struct_size(name, plan, SIZE_THROUGH(nib_plan, estimated_us));
}

static nib_status problem_intake(const nib_weights_desc *given_desc,
                                 const nib_options *given_options, int64_t m,
                                 nib_weights_desc *desc, nib_options *options) {
    NIB_TRY(weights_desc_intake(given_desc, desc));
    if (!desc->n)
        desc->n = 2;
    NIB_TRY(options_intake(desc, given_options, options));
    return check_m(desc, options, m);
}

nib_status nib_plan_list(const nib_weights_desc *desc, const nib_options *options, int64_t m,
                         nib_plan *plans, int32_t capacity, int32_t *count) {
    DEFAULT_FLOAT_MODE();
    nib_weights_desc problem;
    nib_options settings;
    NIB_TRY(problem_intake(desc, options, m, &problem, &settings));
    NIB_TRY(check_integer("", "capacity", capacity, 0, MAX_EXTENT));
    REQUIRE(count);
    if (capacity)
        NIB_TRY(check_plan_struct("plans", plans));

    nib_plan *found = calloc(max_i64(capacity, 1), sizeof *found);
    CHECK_ALLOCATED(found);
    nib_status status =
        QUIETLY(backend_of(problem.target)
                    ->plan_list(&problem, &settings, max_i64(m, 1), found, capacity, count));
    for (int32_t i = 0; status == NIB_OK && i < capacity && i < *count; i++)
        struct_write((char *)plans + i * plans->size, plans->size, &found[i], sizeof *found);
    free(found);
    return status;
}

nib_status nib_plan_for(const nib_weights_desc *desc, const nib_options *options, int64_t m,
                        nib_plan *plan) {
    int32_t count;
    NIB_TRY(check_plan_struct("plan", plan));
    return nib_plan_list(desc, options, m, plan, 1, &count);
}

nib_status nib_plan_record(const nib_weights_desc *desc, const nib_options *options, int64_t m,
                           const nib_plan *plan) {
    DEFAULT_FLOAT_MODE();
    nib_weights_desc problem;
    nib_options settings;
    NIB_TRY(problem_intake(desc, options, m, &problem, &settings));
    NIB_TRY(check_plan_struct("plan", plan));
    const backend *planner = backend_of(problem.target);
    if (!planner->plan_record)
        return UNSUPPORTED("the CPU has only one plan, so none can be recorded");
    return QUIETLY(planner->plan_record(&problem, &settings, m, plan));
}

nib_status nib_op_plan(const nib_op *op, int64_t m, int64_t expected_m, nib_plan *plan) {
    DEFAULT_FLOAT_MODE();
    NIB_TRY(op_check_m(op, m));
    NIB_TRY(check_integer("", "expected_m", expected_m, 0, MAX_EXTENT));
    NIB_TRY(check_plan_struct("plan", plan));
    if (!op->impl)
        return nib_plan_for(&op->weights->desc, &op->options, m, plan);
    nib_plan found = {.size = sizeof found};
    m = max_i64(m, 1);
    op->weights->backend->op_plan(op->impl, m, rows_expected(m, expected_m), &found);
    struct_write(plan, plan->size, &found, sizeof found);
    return NIB_OK;
}

nib_status nib_compile(const nib_weights_desc *desc, const nib_options *options, int64_t m,
                       const char *folder, int32_t *files) {
    DEFAULT_FLOAT_MODE();
    nib_weights_desc problem;
    nib_options settings;
    NIB_TRY(problem_intake(desc, options, max_i64(m, 0), &problem, &settings));
    REQUIRE(folder);
    const backend *compiler = backend_of(problem.target);
    if (!compiler->compile)
        return UNSUPPORTED(NOTHING_TO_COMPILE);
    int32_t written = 0;
    NIB_TRY(QUIETLY(compiler->compile(&problem, &settings, m ? m : 1, folder, &written)));
    if (files)
        *files = written;
    return NIB_OK;
}
