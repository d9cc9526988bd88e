/* Checks an operation's Blackwell kernels against the portable one.
 *
 * The problem is the first rows of the caller's first expert, times random activations. N is a
 * run-time value, so the kernels are the very ones that the operation will run. A verdict holds for
 * every operation that shares the kernel, so each takes the paths that any might: with and without
 * a K split, and with scales in rows and in tiles.
 */
#include "backend/shape.h"
#include "cuda/op.h"
#include "format/codec.h"

#include <math.h>
#include <stdlib.h>

/* N is more than any one tile, and M two tiles and a short one. Two persistent blocks then each
 * have several tiles, of which both tall and short ones meet each accumulator. */
enum { CHECK_N = 272, SHORT_ROWS = 19, MOST_ROWS = 2 * 256 + SHORT_ROWS, CHECK_BLOCKS = 2 };

typedef struct trial {
    int64_t rows, cols;
    nib_matrix x, tiled; /* the same values; `tiled` has no scales unless they come in blocks */
    nib_run_args args;
    void *expected, *found; /* on the host */
} trial;

static int64_t rows_for(const gemm_plan *plan) {
    return min_i64(2 * plan->tiling.block_m + SHORT_ROWS, MOST_ROWS);
}

/* A copy of `op` that has only those weights, and runs one plan for every M. */
static void narrow(cuda_op *view, const cuda_op *op, int variant, const gemm_plan *plan) {
    *view = *op;
    view->problem.desc = &view->desc;
    view->desc.n = min_i64(op->desc.n, CHECK_N);
    view->desc.experts = 1;
    view->device.profile.multiprocessors = view->desc.n > plan->tiling.block_n ? CHECK_BLOCKS : 1;
    view->schedule.bucket_count = 1;
    view->schedule.plans[0] = *plan;
    view->schedule.variant_of[0] = variant;
}

/* Frees `from`, which is NULL if there was no memory for it. */
static nib_status upload(void **to, void *from, int64_t bytes) {
    nib_status status = from ? gpu_alloc((size_t)bytes, to) : OUT_OF_MEMORY();
    if (status == NIB_OK)
        status = gpu_copy(*to, from, (size_t)bytes);
    free(from);
    return status;
}

/* Sizes vary from one block of 16 to the next, so that a misplaced scale shows. */
static void *random_floats(const nib_matrix *x) {
    int64_t count = x->rows * x->data_stride / 2;
    uint16_t *values = malloc((size_t)count * sizeof *values);
    unsigned seed = 1;
    int exponent = 0;
    for (int64_t i = 0; values && i < count; i++) {
        exponent = i % 16 ? exponent : -8 - rand_r(&seed) % 4;
        float value = ldexpf((float)(rand_r(&seed) % 255 - 127), exponent);
        float_store(values, i, x->encoding.format, value);
    }
    return values;
}

/* Any E2M1 code, or E4M3 below 2. */
static void *random_codes(const nib_matrix *x) {
    unsigned seed = 1, mask = format_get(x->encoding.format)->bits == 8 ? 0xBF : 0xFF;
    uint8_t *codes = malloc((size_t)(x->rows * x->data_stride));
    for (int64_t i = 0; codes && i < x->rows * x->data_stride; i++)
        codes[i] = (uint8_t)(rand_r(&seed) & mask);
    return codes;
}

/* The same in either layout, over four octaves below 1/8. The padding is NaN. */
static void *random_scales(nib_matrix x) {
    bool e8m0 = format_get(x.encoding.format)->scale == SCALE_E8M0;
    unsigned seed = 2;
    x.scales = malloc((size_t)matrix_scales_size(&x));
    if (!x.scales)
        return NULL;
    memset(x.scales, 0xFF, (size_t)matrix_scales_size(&x));
    for (int64_t row = 0, blocks = matrix_scale_cols(&x); row < x.rows; row++) {
        scale_row scales = matrix_scale_row(&x, row);
        for (int64_t block = 0; block < blocks; block++)
            *scale_in(scales, block) = e8m0 ? 120 + rand_r(&seed) % 4 : 1 + rand_r(&seed) % 31;
    }
    return x.scales;
}

static nib_status make_input(trial *t, const nib_weights_desc *desc) {
    scale_kind scale = format_get(desc->acts.format)->scale;
    bool blocks = scale == SCALE_E8M0 || scale == SCALE_E4M3;
    nib_encoding floats = {desc->acts.format == NIB_F16 ? NIB_F16 : NIB_BF16};
    t->x = matrix_compact(blocks ? &desc->acts : &floats, NIB_SCALES_ROW_MAJOR, t->rows, desc->k);
    t->x.data_stride = round_up(t->x.data_stride, 16);
    t->x.scale_stride = round_up(t->x.scale_stride, 16);
    NIB_TRY(upload(&t->x.data, blocks ? random_codes(&t->x) : random_floats(&t->x),
                   t->rows * t->x.data_stride));
    if (!blocks)
        return NIB_OK;
    t->tiled = t->x;
    t->tiled.scale_layout = NIB_SCALES_128X4;
    NIB_TRY(upload(&t->x.scales, random_scales(t->x), matrix_scales_size(&t->x)));
    return upload(&t->tiled.scales, random_scales(t->tiled), matrix_scales_size(&t->tiled));
}

static nib_status start_trial(trial *t, const cuda_op *op) {
    nib_weights_desc desc = op->desc;
    desc.n = min_i64(desc.n, CHECK_N);
    t->rows = rows_for(&op->schedule.variants[0]);
    for (int variant = 1; variant < op->schedule.variant_count; variant++)
        t->rows = max_i64(t->rows, rows_for(&op->schedule.variants[variant]));
    t->cols = output_cols(&desc);
    t->args.top_k = 1;
    t->args.y_stride = t->cols * format_get(op->options.out_type)->bits / 8;
    size_t y_bytes = (size_t)(t->rows * t->args.y_stride);
    t->expected = malloc(y_bytes);
    t->found = malloc(y_bytes);
    CHECK_ALLOCATED(t->expected && t->found);
    NIB_TRY(make_input(t, &desc));
    NIB_TRY(gpu_alloc(MOST_ROWS * sizeof(int32_t), (void **)&t->args.routing));
    return gpu_alloc(y_bytes, &t->args.y);
}

static void end_trial(trial *t) {
    gpu_free(t->args.workspace);
    gpu_free(t->args.y);
    gpu_free((void *)t->args.routing);
    gpu_free(t->tiled.scales);
    gpu_free(t->x.scales);
    gpu_free(t->x.data);
    free(t->found);
    free(t->expected);
}

static nib_status grow_workspace(nib_run_args *args, size_t bytes) {
    if (bytes <= args->workspace_bytes)
        return NIB_OK;
    gpu_free(args->workspace);
    args->workspace = NULL;
    args->workspace_bytes = bytes;
    return gpu_alloc(bytes, &args->workspace);
}

/* On the first `rows` of `x`. Y starts as NaN, so that an element that is never written cannot
 * pass. Every row goes to expert 0: as ids, as the offsets 0 and M, or as a count. */
static nib_status run_trial(trial *t, const cuda_op *view, nib_matrix x, int64_t rows, void *y) {
    int32_t routing[MOST_ROWS] = {0};
    if (view->options.layout == NIB_CONTIGUOUS || view->options.layout == NIB_MASKED)
        routing[view->options.layout == NIB_CONTIGUOUS] = (int32_t)rows;
    NIB_TRY(gpu_copy((void *)t->args.routing, routing, sizeof routing));
    size_t y_bytes = (size_t)(rows * t->args.y_stride);
    memset(y, 0xFF, y_bytes);
    NIB_TRY(gpu_copy(t->args.y, y, y_bytes));
    NIB_TRY(grow_workspace(&t->args, cuda_workspace_size(view, rows)));
    nib_run_args args = t->args;
    args.m = args.expected_m = x.rows = rows;
    args.x = &x;
    NIB_TRY(cuda_run(view, &args));
    return gpu_copy(y, t->args.y, y_bytes);
}

/* The routes round differently, but a wrong index or scale is off by the size of the results.
 * Weights that are all zero prove nothing. */
static verdict compare_results(const trial *t, int64_t rows, nib_format type) {
    verdict result = VERDICT_NONE;
    for (int64_t col = 0; col < t->cols; col++) {
        float largest = 0;
        for (int64_t i = col; i < t->rows * t->cols; i += t->cols)
            largest = fmaxf(largest, fabsf(float_load(t->expected, i, type)));
        if (largest < 0x1p-14F || isinf(largest))
            continue;
        result = VERDICT_RIGHT;
        for (int64_t i = col; i < rows * t->cols; i += t->cols) {
            float expected = float_load(t->expected, i, type);
            if (!isnan(expected) &&
                !(fabsf(float_load(t->found, i, type) - expected) <= largest / 32))
                return VERDICT_WRONG;
        }
    }
    return result;
}

/* The first run has scales in rows and no split. The second has what it can of the others. */
static nib_status judge(trial *t, cuda_op *view, const cuda_op *op, int variant) {
    gemm_plan whole = op->schedule.variants[variant], split = whole;
    if (plan_split(&op->problem, &whole, 1) != NIB_OK)
        whole = split;
    if (split.split_k == 1 &&
        (!op->kernels[variant][ROLE_FINISH] || plan_split(&op->problem, &split, 2) != NIB_OK))
        split = whole;
    bool tiles = t->tiled.scales && OPERAND_IS_SCALED(whole.tiling.operand);
    int64_t rows = rows_for(&whole);
    verdict result = VERDICT_NONE;
    for (int run = 0; run <= (split.split_k > 1 || tiles) && result != VERDICT_WRONG; run++) {
        narrow(view, op, variant, run ? &split : &whole);
        NIB_TRY(run_trial(t, view, run && tiles ? t->tiled : t->x, rows, t->found));
        result = compare_results(t, rows, op->options.out_type);
    }
    if (result != VERDICT_NONE)
        kernel_judge(op->kernels[variant][ROLE_MULTIPLY], result);
    return NIB_OK;
}

static nib_status run_trials(trial *t, cuda_op *view, const cuda_op *op, const cuda_op *portable) {
    NIB_TRY(start_trial(t, op));
    narrow(view, portable, 0, &portable->schedule.variants[0]);
    NIB_TRY(run_trial(t, view, t->x, t->rows, t->expected));
    for (int variant = 0; variant < op->schedule.variant_count; variant++)
        if (kernel_verdict(op->kernels[variant][ROLE_MULTIPLY]) == VERDICT_NONE)
            NIB_TRY(judge(t, view, op, variant));
    return NIB_OK;
}

nib_status native_check(const cuda_op *op, const cuda_op *portable) {
    cuda_op *view = malloc(sizeof *view);
    CHECK_ALLOCATED(view);
    trial t = {0};
    nib_status status = run_trials(&t, view, op, portable);
    end_trial(&t);
    free(view);
    return status;
}
