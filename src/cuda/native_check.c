/* Checks an operation's Blackwell kernels against the portable one.
 *
 * The problem is the first rows of the caller's first expert, times random activations. N is a
 * run-time value, so the kernels are the very ones that the operation will run.
 */
#include "backend/shape.h"
#include "cuda/op.h"
#include "format/codec.h"

#include <math.h>
#include <stdlib.h>

/* More than any one tile, and no multiple of one. */
enum { CHECK_M = 275, CHECK_N = 272 };

typedef struct trial {
    int64_t cols;
    size_t y_bytes;
    nib_matrix x;
    nib_run_args args;
    void *expected, *found; /* on the host */
} trial;

/* A copy of `op` that has only those weights, and runs one of its kernels for every M. */
static void narrow(cuda_op *view, const cuda_op *op, int variant) {
    *view = *op;
    view->problem.desc = &view->desc;
    view->desc.n = min_i64(op->desc.n, CHECK_N);
    view->desc.experts = 1;
    view->schedule.bucket_count = 1;
    view->schedule.plans[0] = op->schedule.variants[variant];
    view->schedule.variant_of[0] = variant;
}

static nib_status upload(void **to, const void *from, size_t bytes) {
    NIB_TRY(gpu_alloc(bytes, to));
    return gpu_copy(*to, from, bytes);
}

/* Sizes vary from one block of 16 to the next, so that a misplaced scale shows. */
static nib_status make_input(trial *t, const nib_weights_desc *desc) {
    nib_encoding type = {desc->acts.format == NIB_F16 ? NIB_F16 : NIB_BF16};
    t->x = matrix_compact(&type, NIB_SCALES_ROW_MAJOR, CHECK_M, desc->k);
    t->x.data_stride = round_up(t->x.data_stride, 16);
    int64_t count = CHECK_M * t->x.data_stride / 2;
    uint16_t *values = malloc((size_t)count * sizeof *values);
    if (!values)
        return nib_set_error(NIB_ERROR_MEMORY, "out of memory while checking a kernel");
    unsigned seed = 1;
    int exponent = 0;
    for (int64_t i = 0; i < count; i++) {
        exponent = i % 16 ? exponent : -8 - rand_r(&seed) % 4;
        float_store(values, i, type.format, ldexpf((float)(rand_r(&seed) % 255 - 127), exponent));
    }
    nib_status status = upload(&t->x.data, values, (size_t)count * sizeof *values);
    free(values);
    return status;
}

static nib_status start_trial(trial *t, const cuda_op *native, const cuda_op *portable) {
    /* Every row goes to expert 0: as ids, as the offsets 0 and M, or as a count. */
    int32_t routing[CHECK_M] = {0};
    if (native->options.layout == NIB_CONTIGUOUS || native->options.layout == NIB_MASKED)
        routing[native->options.layout == NIB_CONTIGUOUS] = CHECK_M;
    nib_run_args *args = &t->args;
    t->cols = output_cols(&native->desc);
    *args = (nib_run_args){.m = CHECK_M, .x = &t->x, .top_k = 1, .expected_m = CHECK_M};
    args->y_stride = t->cols * format_get(native->options.out_type)->bits / 8;
    args->workspace_bytes = (size_t)max_i64((int64_t)cuda_workspace_size(native, CHECK_M),
                                            (int64_t)cuda_workspace_size(portable, CHECK_M));
    t->y_bytes = (size_t)(CHECK_M * args->y_stride);
    t->expected = malloc(t->y_bytes);
    t->found = malloc(t->y_bytes);
    if (!t->expected || !t->found)
        return nib_set_error(NIB_ERROR_MEMORY, "out of memory while checking a kernel");
    NIB_TRY(make_input(t, &native->desc));
    NIB_TRY(upload((void **)&args->routing, routing, sizeof routing));
    NIB_TRY(gpu_alloc(t->y_bytes, &args->y));
    return gpu_alloc(args->workspace_bytes + 1, &args->workspace);
}

static void end_trial(trial *t) {
    gpu_free(t->args.workspace);
    gpu_free(t->args.y);
    gpu_free((void *)t->args.routing);
    gpu_free(t->x.data);
    free(t->found);
    free(t->expected);
}

/* Y starts as NaN, so that an element that is never written cannot pass. */
static nib_status run_trial(const trial *t, const cuda_op *view, void *y) {
    memset(y, 0xFF, t->y_bytes);
    NIB_TRY(gpu_copy(t->args.y, y, t->y_bytes));
    NIB_TRY(cuda_run(view, &t->args));
    return gpu_copy(y, t->args.y, t->y_bytes);
}

/* The routes round differently, but a wrong index or scale is off by the size of the results. */
static bool results_agree(const trial *t, nib_format type, bool *conclusive) {
    for (int64_t col = 0; col < t->cols; col++) {
        float largest = 0;
        for (int64_t i = col; i < CHECK_M * t->cols; i += t->cols)
            largest = fmaxf(largest, fabsf(float_load(t->expected, i, type)));
        if (largest < 0x1p-14F || isinf(largest))
            continue;
        *conclusive = true;
        for (int64_t i = col; i < CHECK_M * t->cols; i += t->cols) {
            float expected = float_load(t->expected, i, type);
            if (!isnan(expected) &&
                !(fabsf(float_load(t->found, i, type) - expected) <= largest / 32))
                return false;
        }
    }
    return true;
}

static nib_status run_trials(trial *t, cuda_op views[2], const cuda_op *op,
                             const cuda_op *portable) {
    narrow(&views[0], op, 0);
    narrow(&views[1], portable, 0);
    NIB_TRY(start_trial(t, &views[0], &views[1]));
    NIB_TRY(run_trial(t, &views[1], t->expected));
    for (int variant = 0; variant < op->schedule.variant_count; variant++) {
        const kernel *main_loop = op->kernels[variant][ROLE_MULTIPLY];
        if (kernel_verdict(main_loop) != VERDICT_NONE)
            continue;
        narrow(&views[0], op, variant);
        NIB_TRY(run_trial(t, &views[0], t->found));
        bool conclusive = false;
        if (!results_agree(t, op->options.out_type, &conclusive))
            kernel_judge(main_loop, VERDICT_WRONG);
        else if (conclusive) /* weights that are all zero prove nothing */
            kernel_judge(main_loop, VERDICT_RIGHT);
    }
    return NIB_OK;
}

nib_status native_check(const cuda_op *op, const cuda_op *portable) {
    cuda_op *views = malloc(2 * sizeof *views);
    if (!views)
        return nib_set_error(NIB_ERROR_MEMORY, "out of memory while checking a kernel");
    trial t = {0};
    nib_status status = run_trials(&t, views, op, portable);
    end_trial(&t);
    free(views);
    return status;
}
