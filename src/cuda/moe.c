#include "cuda/moe.h"

#include "cuda/op.h"
#include "moe/args.h"
#include "plan/families/gemv.h"

#include <assert.h>
#include <stdlib.h>

enum { WARP = 32 };
static_assert((int)MAX_TOP_K <= WARP, "a lane holds each of a token's slots");

typedef struct moe_steps {
    const kernel *kernels[MOE_KERNELS];
    gemm_plan gemv_sum;
} moe_steps;

static const cuda_op *op_of(const moe_job *job, int part) { return job->layer->parts[part].op; }

void moe_specs(nib_target target, nib_format out_type, kernel_spec specs[MOE_GEMV_SUM]) {
    specs[MOE_CHOOSE] = (kernel_spec){"routing/choose.cu", "nibble_moe_choose", target, ""};
    specs[MOE_COPY] = (kernel_spec){"moe/copy.cu", "nibble_moe_copy", target, ""};
    specs[MOE_ROUTE] = route_spec(target);
    specs[MOE_SUM] = (kernel_spec){"moe/sum.cu", "nibble_moe_sum", target, ""};
    kernel_define(&specs[MOE_SUM], "OUT_TYPE", (int)out_type);
}

/* Returns how many kernels the layer has. They follow from the target's profile and not the GPU's
 * own, so that a bundle holds them. */
static int layer_specs(const moe_layer *layer, const nib_options *down_options,
                       kernel_spec specs[MOE_KERNELS], gemm_plan *gemv_sum) {
    const moe_part *parts = layer->parts;
    const profile *usual = profile_of(parts->desc->target);
    moe_specs(usual->target, layer->options.out_type, specs);
    gemm_problem gate_up = problem_of(parts[GATE_UP].desc, parts[GATE_UP].options, usual),
                 down = problem_of(parts[DOWN].desc, down_options, usual);
    return MOE_GEMV_SUM +
           gemv_sum_plan(&gate_up, &down, layer->desc.top_k, gemv_sum, &specs[MOE_GEMV_SUM]);
}

nib_status cuda_moe_prepare(moe_layer *layer) {
    const cuda_op *down = layer->parts[DOWN].op;
    moe_steps *steps = layer->steps = calloc(1, sizeof *steps);
    CHECK_ALLOCATED(steps);
    if (!down)
        return NIB_OK;
    kernel_spec specs[MOE_KERNELS];
    int count = layer_specs(layer, &down->options, specs, &steps->gemv_sum);
    return kernels_load(&down->device, specs, count, steps->kernels);
}

nib_status cuda_moe_compile(const moe_layer *layer, const char *folder) {
    kernel_spec specs[MOE_KERNELS];
    gemm_plan gemv_sum;
    int count = layer_specs(layer, layer->parts[DOWN].options, specs, &gemv_sum);
    return kernels_write_bundle(specs, count, folder, NULL);
}

static bool takes_two_kernels(const moe_layer *layer, int64_t slots, int64_t expected_m) {
    const moe_steps *steps = layer->steps;
    const gemm_plan *gate_up = op_plan_for(layer->parts[GATE_UP].op, slots, expected_m);
    return steps->kernels[MOE_GEMV_SUM] && routes_itself(&gate_up->tiling);
}

bool cuda_moe_plan(const moe_layer *layer, int64_t slots, int64_t expected_m, nib_plan *down) {
    if (!takes_two_kernels(layer, slots, expected_m))
        return false;
    const cuda_op *op = layer->parts[DOWN].op;
    gemm_plan plan = ((const moe_steps *)layer->steps)->gemv_sum;
    plan.microseconds = estimate_microseconds(&op->problem, &plan, expected_m);
    plan_describe(&op->problem, &plan, down);
    down->input_pass = false;
    return true;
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

static moe_token_rows token_rows(void *data, int64_t stride, int64_t bytes) {
    return (moe_token_rows){data, stride, bytes, ((uintptr_t)data | (uintptr_t)stride) % 16 == 0};
}

/* Each takes the same number of 16-byte pieces, as few as may be. */
static int row_threads(int64_t bytes) {
    int64_t pieces = ceil_div(bytes, 16);
    return (int)round_up(ceil_div(pieces, ceil_div(pieces, MOE_ROW_THREADS)), WARP);
}

/* Within a call, each kernel starts under the tail of the one before. */
static nib_status launch_step(const moe_job *job, moe_kernel which, launch how, bool *pdl,
                              const void *args) {
    how.stream = job->args->stream;
    how.pdl = *pdl;
    *pdl = true;
    return kernel_launch(((const moe_steps *)job->layer->steps)->kernels[which], &how, args);
}

static launch by_rows(int64_t rows, int64_t bytes) {
    return (launch){{(unsigned)rows}, row_threads(bytes)};
}

static choose_args choice_of(const moe_job *job) {
    const nib_matrix *logits = job->args->logits;
    return (choose_args){
        .logits = logits->data,
        .logits_stride = logits->data_stride,
        .chosen_ids = job->chosen_ids,
        .chosen_weights = job->chosen_weights,
        .logits_type = (int)logits->encoding.format,
        .logit_count = (int)logits->cols,
        .softmax_before = job->layer->desc.scoring == NIB_SOFTMAX_BEFORE,
        .tokens = (int)job->tokens,
        .top_k = job->top_k,
    };
}

static nib_status choose_experts(const moe_job *job, bool *pdl) {
    choose_args choose = choice_of(job);
    launch how = {{(unsigned)ceil_div(job->tokens, CHOOSE_THREADS / WARP)}, CHOOSE_THREADS};
    return launch_step(job, MOE_CHOOSE, how, pdl, &choose);
}

/* gate_up reads X where it lies if it can, and otherwise a copy of its elements. */
static nib_status take_tokens(moe_job *job, bool *pdl) {
    const nib_matrix *x = job->args->x;
    nib_run_args *run = &job->runs[GATE_UP];
    run->x = x;
    run->prepared = job->args->prepared;
    if (!x)
        return NIB_OK;
    moe_copy_args copy = {
        .x = token_rows(x->data, x->rows > 1 ? x->data_stride : 0, matrix_row_bytes(x)),
        .to = job->gathered_x.data,
        .to_stride = job->gathered_x.data_stride,
        .weights = moe_router_weights(job, true),
        .x_type = (int)x->encoding.format,
    };
    if (copy.x.aligned && !copy.weights)
        return NIB_OK;
    copy.copies = copy.weights ? job->top_k : 1;
    job->gathered_x = *x;
    job->gathered_x.data = copy.to;
    job->gathered_x.data_stride = copy.to_stride;
    job->gathered_x.rows *= copy.copies;
    run->x = &job->gathered_x;
    run->top_k /= copy.copies;
    return launch_step(job, MOE_COPY, by_rows(run->x->rows, copy.x.bytes), pdl, &copy);
}

static nib_status multiply_and_sum(const moe_job *job, choose_args choice) {
    const nib_moe_args *args = job->args;
    const cuda_op *down = op_of(job, DOWN);
    const gemm_plan *plan = &((const moe_steps *)job->layer->steps)->gemv_sum;
    nib_run_args run = job->runs[DOWN];
    run.y = args->y;
    run.y_stride = args->y_stride;
    run.residual = args->residual;
    run.residual_stride = args->residual_stride;
    run.row_weights = moe_router_weights(job, false);
    gemv_args all = op_gemv_args(down, plan, &run, true);
    gemv_grid grid = gemv_sum_grid(&down->problem, job->tokens, job->top_k);
    all.group_slots = grid.group_slots;
    all.choice = choice;
    all.slot_clocks = gemv_sum_delay(&op_of(job, GATE_UP)->problem, grid);
    launch how = {
        {(unsigned)grid.groups, (unsigned)grid.blocks}, plan->tiling.threads, plan->smem_bytes};
    return launch_step(job, MOE_GEMV_SUM, how, &(bool){true}, &all);
}

/* For a few tokens, the routing kernel chooses in less time than a launch takes. */
static nib_status sort_slots(const moe_job *job, bool *pdl) {
    route_args routing = op_route_args(op_of(job, GATE_UP), &job->runs[GATE_UP]);
    if (job->args->logits && job->tokens <= ROUTE_MAX_THREADS / WARP)
        routing.choice = choice_of(job);
    else if (job->args->logits)
        NIB_TRY(choose_experts(job, pdl));
    routing.tables[1] = op_route_args(op_of(job, DOWN), &job->runs[DOWN]).tables[0];
    routing.order = job->order;
    routing.positions = job->positions;
    launch how = route_launch(&routing);
    return launch_step(job, MOE_ROUTE, how, pdl, &routing);
}

static nib_status sum_results(const moe_job *job, bool *pdl) {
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
    return launch_step(job, MOE_SUM, by_rows(job->tokens, sum.y.bytes), pdl, &sum);
}

/* For one token, both kernels choose for themselves in less time than a launch takes. */
static nib_status run_by_slots(moe_job *job, bool pdl) {
    choose_args choice = {0};
    if (job->args->logits && job->tokens == 1 && !job->layer->desc.weights_on_input)
        choice = choice_of(job);
    else if (job->args->logits)
        NIB_TRY(choose_experts(job, &pdl));
    NIB_TRY(take_tokens(job, &pdl));
    run_link link = {pdl, .choice = choice};
    NIB_TRY(op_launch(op_of(job, GATE_UP), &job->runs[GATE_UP], link));
    return multiply_and_sum(job, choice);
}

/* Whichever its kernel, gate_up writes its rows in the order of their experts. */
static nib_status run_by_experts(moe_job *job, bool pdl) {
    NIB_TRY(sort_slots(job, &pdl));
    NIB_TRY(take_tokens(job, &pdl));
    run_link link = {pdl, .routed = true, .order = job->order, .positions = job->positions};
    NIB_TRY(op_launch(op_of(job, GATE_UP), &job->runs[GATE_UP], link));
    link = (run_link){pdl, .routed = true, .old_tiles = true};
    NIB_TRY(op_launch(op_of(job, DOWN), &job->runs[DOWN], link));
    return sum_results(job, &pdl);
}

nib_status cuda_moe_run(const moe_layer *layer, const nib_moe_args *args) {
    moe_job job;
    moe_job_start(layer, args, &job);
    NIB_TRY(gpu_enter(&op_of(&job, GATE_UP)->device));
    NIB_TRY(check_pointers(args));
    for (int i = 0; i < MOE_PARTS; i++) {
        job.runs[i].routing = args->logits ? job.chosen_ids : args->ids;
        job.runs[i].routing_int64 = !args->logits && args->ids_int64;
        job.runs[i].expert_map = args->expert_map;
        job.runs[i].expert_map_size = args->expert_map_size;
    }
    job.runs[GATE_UP].top_k = job.top_k;
    bool by_slots = takes_two_kernels(layer, job.slots, args->expected_m);
    return (by_slots ? run_by_slots : run_by_experts)(&job, layer->options.pdl);
}
