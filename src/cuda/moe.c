#include "cuda/moe.h"

#include "cuda/op.h"
#include "plan/prefetch.h"

#include <assert.h>
#include <stdlib.h>

enum { WARP = 32 };
static_assert((int)MAX_TOP_K <= WARP, "a lane holds each of a token's slots");
static_assert((int)ROW_ARRAYS == MOE_BYTE_ARRAYS, "a gather can move every array by bytes");
static_assert(MOE_FEW_TOKENS * MAX_TOP_K <= MOE_FEW_SLOTS, "logits never reach the sort kernel");

static const cuda_op *op_of(const moe_job *job, int part) { return job->layer->parts[part].op; }

void moe_specs(nib_target target, nib_format out_type, kernel_spec specs[MOE_KERNELS]) {
    specs[MOE_CHOOSE] = (kernel_spec){"routing/choose.cu", "nibble_moe_choose", target, ""};
    specs[MOE_SORT] = (kernel_spec){"routing/sort.cu", "nibble_moe_sort", target, ""};
    for (moe_kernel i = MOE_GATHER; i <= MOE_ROUTE_AND_GATHER_SCALED; i++) {
        specs[i] = (kernel_spec){"moe/gather.cu", "nibble_moe_gather", target, ""};
        kernel_define(&specs[i], "ROUTES",
                      i == MOE_ROUTE_AND_GATHER || i == MOE_ROUTE_AND_GATHER_SCALED);
        kernel_define(&specs[i], "SCALED", i >= MOE_GATHER_SCALED);
    }
    specs[MOE_SUM] = (kernel_spec){"moe/sum.cu", "nibble_moe_sum", target, ""};
    kernel_define(&specs[MOE_SUM], "OUT_TYPE", (int)out_type);
}

/* Of the form that gate_up reads, when it holds `rows`. */
static void prepared_arrays(const moe_job *job, int64_t rows, const void *prepared,
                            row_array arrays[ROW_ARRAYS]) {
    const cuda_op *op = op_of(job, GATE_UP);
    const gemm_tiling *t = &op->schedule.plans[op_bucket(op, job->slots, job->slots)].tiling;
    prepared_form form = prepared_form_of(&op->problem, t);
    if (form.standard) {
        int64_t bytes;
        nib_matrix x = prepared_matrix_of(&op->desc.acts, rows, op->desc.k, prepared, &bytes);
        matrix_row_arrays(&x, arrays);
        return;
    }
    prepared_layout at = prepared_layout_of(form.operand, rows, op->desc.k);
    uint8_t *base = (uint8_t *)prepared;
    int64_t groups =
        has_x_group_scales(&op->problem, t) ? ceil_div(op->desc.k, FLOAT_SCALE_GROUP) : 0;
    arrays[0] = (row_array){base, at.row_bytes, at.row_bytes};
    arrays[1] = (row_array){base + at.row_scales, 4, 4};
    arrays[2] = (row_array){base + at.wide_rows, 4, 4};
    arrays[3] = (row_array){base + at.group_scales, 4 * groups, 4 * groups};
}

/* Makes gate_up read the gathered rows of `prepared`, which has a row for each token. */
static void use_prepared(moe_job *job, const void *prepared) {
    nib_run_args *run = &job->runs[GATE_UP];
    run->x = NULL;
    run->prepared = job->results.data;
    prepared_arrays(job, job->tokens, prepared, job->input);
    prepared_arrays(job, job->slots, run->prepared, job->gathered);
}

/* The steps are an array of kernels. */
nib_status cuda_moe_prepare(moe_layer *layer) {
    const cuda_op *op = layer->parts[GATE_UP].op;
    kernel_spec specs[MOE_KERNELS];
    moe_specs(op->desc.target, layer->options.out_type, specs);
    layer->steps = malloc(MOE_KERNELS * sizeof(kernel *));
    if (!layer->steps)
        return nib_set_error(NIB_ERROR_MEMORY, "out of memory for a layer");
    return kernels_load(&op->device, specs, MOE_KERNELS, (const kernel **)layer->steps);
}

nib_status cuda_moe_compile(nib_target target, nib_format out_type, const char *folder) {
    kernel_spec specs[MOE_KERNELS];
    moe_specs(target, out_type, specs);
    return kernels_write_bundle(specs, MOE_KERNELS, folder, NULL);
}

static nib_status check_pointers(const nib_moe_args *args) {
    NIB_TRY(args->x ? check_matrix_pointers(args->x, "x")
                    : gpu_check_pointer(args->prepared, "prepared"));
    if (args->logits)
        NIB_TRY(check_matrix_pointers(args->logits, "logits"));
    NIB_TRY(gpu_check_pointer(args->y, "y"));
    NIB_TRY(gpu_check_pointer(args->residual, "residual"));
    NIB_TRY(gpu_check_pointer(args->ids, "ids"));
    NIB_TRY(gpu_check_pointer(args->router_weights, "router_weights"));
    NIB_TRY(gpu_check_pointer(args->expert_map, "expert_map"));
    NIB_TRY(gpu_check_pointer(args->gate_up_bias, "gate_up_bias"));
    NIB_TRY(gpu_check_pointer(args->down_bias, "down_bias"));
    NIB_TRY(gpu_check_pointer(args->down_tensor_scale, "down_tensor_scale"));
    return gpu_check_pointer(args->workspace, "workspace");
}

static moe_routing_args routing_of(const moe_job *job) {
    const nib_moe_args *args = job->args;
    const nib_matrix *logits = args->logits;
    moe_routing_args routing = {
        .ids = logits ? job->chosen_ids : args->ids,
        .wide_ids = !logits && args->ids_int64,
        .weights = moe_router_weights(job, true),
        .expert_map = args->expert_map,
        .expert_map_size = args->expert_map_size,
        .experts = job->experts,
        .tokens = (int)job->tokens,
        .top_k = job->top_k,
        .offsets = job->offsets,
        .positions = job->positions,
    };
    if (logits) {
        routing.logits = logits->data;
        routing.logits_stride = logits->data_stride;
        routing.logits_type = (int)logits->encoding.format;
        routing.logit_count = (int)logits->cols;
        routing.softmax_before = job->layer->desc.scoring == NIB_SOFTMAX_BEFORE;
        routing.chosen_ids = job->chosen_ids;
        routing.chosen_weights = job->chosen_weights;
    }
    return routing;
}

static moe_token_rows token_rows(void *data, int64_t stride, int64_t bytes) {
    return (moe_token_rows){data, stride, bytes, ((uintptr_t)data | (uintptr_t)stride) % 16 == 0};
}

/* Each takes the same number of 16-byte pieces, as few as may be. */
static int row_threads(int64_t bytes) {
    int64_t pieces = ceil_div(bytes, 16);
    return (int)round_up(ceil_div(pieces, ceil_div(pieces, MOE_ROW_THREADS)), WARP);
}

/* Within a call, each kernel starts under the tail of the one before. */
static nib_status launch_step(const moe_job *job, moe_kernel which, int64_t blocks, int threads,
                              launch *how, const void *args) {
    how->grid[0] = (unsigned)blocks;
    how->threads = threads;
    nib_status status = kernel_launch(((const kernel **)job->layer->steps)[which], how, args);
    how->pdl = true;
    return status;
}

/* Elements move in pieces, unless they start or end at an odd byte. Returns whether anything is
 * left to move by bytes. */
static bool describe_rows(const moe_job *job, moe_gather_args *gather) {
    bool any = false;
    for (int i = 0; i < ROW_ARRAYS; i++) {
        const row_array *from = &job->input[i], *to = &job->gathered[i];
        if (i == 0 && ((intptr_t)from->data | from->stride | from->bytes) % 2 == 0) {
            gather->x = token_rows(from->data, from->stride, from->bytes);
            gather->gathered = to->data;
            gather->gathered_stride = to->stride;
        } else if (from->bytes) {
            gather->by_bytes[i] = (moe_byte_array){from->data, to->data, from->stride, to->stride,
                                                   (unsigned)from->bytes};
            any = true;
        }
    }
    return any;
}

static moe_gather_args gather_args_of(const moe_job *job, const moe_routing_args *routing,
                                      bool *scaled) {
    moe_gather_args gather = {
        .routing = *routing,
        .x_type = job->args->x ? (int)job->args->x->encoding.format : 0,
        .weighted = routing->weights != NULL,
    };
    *scaled = describe_rows(job, &gather);
    return gather;
}

/* One kernel routes and gathers. With `writes_tiles` it also does both multiplications' routing. */
static nib_status dispatch_few(const moe_job *job, const moe_routing_args *routing, launch *how,
                               bool writes_tiles) {
    bool scaled;
    moe_gather_args gather = gather_args_of(job, routing, &scaled);
    for (int i = 0; i < MOE_PARTS; i++)
        gather.tables[i] = op_tile_table(op_of(job, i), &job->runs[i]);
    const cuda_op *gate_up = op_of(job, GATE_UP);
    gather.prefetch = prefetch_under_routing(&gate_up->problem, job->slots, gate_up->packed);
    int blocks = writes_tiles ? 1 + (gather.prefetch.share ? MOE_PREFETCH_BLOCKS : 0) : 0;
    return launch_step(job, scaled ? MOE_ROUTE_AND_GATHER_SCALED : MOE_ROUTE_AND_GATHER,
                       job->tokens + blocks, MOE_ROW_THREADS, how, &gather);
}

/* gate_up's own input pass, on each token and not on each of its slots. It writes where it would
 * have, at the start of gate_up's workspace. */
static nib_status quantize_tokens(moe_job *job) {
    const cuda_op *op = op_of(job, GATE_UP);
    void *prepared = job->runs[GATE_UP].workspace;
    use_prepared(job, prepared);
    int variant = op->schedule.variant_of[op_bucket(op, job->slots, job->slots)];
    input_config config =
        input_config_of(&op->problem, &op->schedule.variants[variant].tiling, true);
    input_job pass = {job->args->x, NULL, prepared, op_column_order(op), true, job->args->stream};
    return input_launch(&op->device, op->kernels[variant][ROLE_FROM_FLOAT], &config, &pass);
}

static nib_status dispatch_many(moe_job *job, const moe_routing_args *routing, launch *how) {
    NIB_TRY(launch_step(job, MOE_SORT, job->experts + 1, MOE_SORT_THREADS, how, routing));
    const nib_matrix *x = job->args->x;
    if (x && x->encoding.format != op_of(job, GATE_UP)->desc.acts.format && !routing->weights)
        NIB_TRY(quantize_tokens(job));
    bool scaled;
    moe_gather_args gather = gather_args_of(job, routing, &scaled);
    return launch_step(job, scaled ? MOE_GATHER_SCALED : MOE_GATHER, job->tokens,
                       row_threads(job->input[0].bytes), how, &gather);
}

static nib_status sum_results(const moe_job *job, launch *how) {
    const nib_moe_args *args = job->args;
    moe_sum_args sum = {
        .positions = job->positions,
        .weights = moe_router_weights(job, false),
        .results = job->results.data,
        .results_stride = job->results.data_stride,
        .y = token_rows(args->y, args->y_stride, matrix_row_bytes(&job->results)),
        .top_k = job->top_k,
    };
    if (args->residual)
        sum.residual = token_rows((void *)args->residual, args->residual_stride, sum.y.bytes);
    return launch_step(job, MOE_SUM, job->tokens, row_threads(sum.y.bytes), how, &sum);
}

nib_status cuda_moe_run(const moe_layer *layer, const nib_moe_args *args) {
    moe_job job;
    moe_job_start(layer, args, &job);
    NIB_TRY(gpu_enter(&op_of(&job, GATE_UP)->device));
    NIB_TRY(check_pointers(args));
    if (args->prepared)
        use_prepared(&job, args->prepared);
    moe_routing_args routing = routing_of(&job);
    launch how = {.pdl = layer->options.pdl, .stream = args->stream};
    if (routing.logits && job.tokens > MOE_FEW_TOKENS) {
        NIB_TRY(launch_step(&job, MOE_CHOOSE, ceil_div(job.tokens, MOE_CHOOSE_THREADS / WARP),
                            MOE_CHOOSE_THREADS, &how, &routing));
        routing.logits = NULL;
    }
    bool few = job.slots <= MOE_FEW_SLOTS, routed = few && job.experts <= MOE_ROW_THREADS;
    NIB_TRY(few ? dispatch_few(&job, &routing, &how, routed) : dispatch_many(&job, &routing, &how));
    NIB_TRY(op_launch(op_of(&job, GATE_UP), &job.runs[GATE_UP],
                      routed ? ROUTING_JUST_DONE : ROUTING_TO_DO));
    NIB_TRY(op_launch(op_of(&job, DOWN), &job.runs[DOWN],
                      routed ? ROUTING_DONE_A_RUN_AGO : ROUTING_TO_DO));
    return sum_results(&job, &how);
}
