#include "cuda/moe.h"

#include "cuda/parts.h"
#include "format/matrix.h"
#include "moe/args.h"

#include <assert.h>
#include <stdlib.h>

enum { WARP = 32 };
static_assert((int)MAX_TOP_K <= WARP, "a lane holds each of a token's slots");
static_assert(MOE_FEW_TOKENS * MAX_TOP_K <= MOE_FEW_SLOTS, "logits never reach the sort kernel");

typedef struct moe_steps {
    gpu device;
    const kernel *kernels[MOE_KERNELS];
} moe_steps;

void moe_specs(nib_target target, nib_format out_type, kernel_spec specs[MOE_KERNELS]) {
    specs[MOE_CHOOSE] = (kernel_spec){"moe/choose.cu", "nibble_moe_choose", target, ""};
    specs[MOE_SORT] = (kernel_spec){"moe/sort.cu", "nibble_moe_sort", target, ""};
    specs[MOE_GATHER] = (kernel_spec){"moe/gather.cu", "nibble_moe_gather", target, ""};
    specs[MOE_ROUTE_AND_GATHER] = specs[MOE_GATHER];
    specs[MOE_SUM] = (kernel_spec){"moe/sum.cu", "nibble_moe_sum", target, ""};
    kernel_define(&specs[MOE_GATHER], "ROUTES", 0);
    kernel_define(&specs[MOE_ROUTE_AND_GATHER], "ROUTES", 1);
    kernel_define(&specs[MOE_SUM], "OUT_TYPE", (int)out_type);
}

nib_status cuda_moe_prepare(nib_target target, nib_format out_type, void **steps) {
    moe_steps loaded;
    kernel_spec specs[MOE_KERNELS];
    moe_specs(target, out_type, specs);
    NIB_TRY(gpu_of_target(target, &loaded.device));
    NIB_TRY(kernels_load(&loaded.device, specs, MOE_KERNELS, loaded.kernels));
    moe_steps *made = malloc(sizeof *made);
    if (!made)
        return nib_set_error(NIB_ERROR_MEMORY, "out of memory for a layer");
    *made = loaded;
    *steps = made;
    return NIB_OK;
}

nib_status cuda_moe_compile(nib_target target, nib_format out_type, const char *folder) {
    kernel_spec specs[MOE_KERNELS];
    moe_specs(target, out_type, specs);
    return kernels_write_bundle(specs, MOE_KERNELS, folder, NULL);
}

static nib_status check_pointers(const nib_moe_args *args) {
    NIB_TRY(check_matrix_pointers(args->x, "x"));
    if (args->logits)
        NIB_TRY(check_matrix_pointers(args->logits, "logits"));
    NIB_TRY(gpu_check_pointer(args->y, "y"));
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
        .weights = moe_router_weights(job),
        .expert_map = args->expert_map,
        .expert_map_size = args->expert_map_size,
        .experts = job->experts,
        .tokens = (int)args->x->rows,
        .top_k = job->desc->top_k,
        .offsets = job->offsets,
        .positions = job->positions,
    };
    if (logits) {
        routing.logits = logits->data;
        routing.logits_stride = logits->data_stride;
        routing.logits_type = (int)logits->encoding.format;
        routing.logit_count = (int)logits->cols;
        routing.softmax_before = job->desc->scoring == NIB_SOFTMAX_BEFORE;
        routing.chosen_ids = job->chosen_ids;
        routing.chosen_weights = job->chosen_weights;
    }
    return routing;
}

static moe_token_rows token_rows(void *data, int64_t stride, int64_t bytes) {
    return (moe_token_rows){data, stride, bytes, ((uintptr_t)data | (uintptr_t)stride) % 16 == 0};
}

/* Each takes the same number of 16-byte pieces, as few as may be. */
static int row_threads(const moe_token_rows *rows) {
    int64_t pieces = ceil_div(rows->bytes, 16);
    return (int)round_up(ceil_div(pieces, ceil_div(pieces, MOE_ROW_THREADS)), WARP);
}

/* Within a call, each kernel starts under the tail of the one before. */
static nib_status launch_step(const moe_steps *steps, moe_kernel which, int64_t blocks, int threads,
                              launch *how, const void *args) {
    how->grid[0] = (unsigned)blocks;
    how->threads = threads;
    nib_status status = kernel_launch(steps->kernels[which], how, args);
    how->pdl = true;
    return status;
}

nib_status cuda_moe_dispatch(const void *handle, const moe_job *job, bool *routed) {
    const moe_steps *steps = handle;
    const nib_matrix *x = job->args->x;
    NIB_TRY(gpu_enter(&steps->device));
    NIB_TRY(check_pointers(job->args));
    moe_gather_args gather = {
        .routing = routing_of(job),
        .x = token_rows(x->data, x->data_stride, matrix_row_bytes(x)),
        .gathered = job->gathered.data,
        .gathered_stride = job->gathered.data_stride,
        .x_type = (int)x->encoding.format,
        .weighted = job->desc->weights_on_input && moe_router_weights(job),
    };
    launch how = {.pdl = job->options->pdl, .stream = job->args->stream};
    if (gather.routing.logits && x->rows > MOE_FEW_TOKENS) {
        NIB_TRY(launch_step(steps, MOE_CHOOSE, ceil_div(x->rows, MOE_CHOOSE_THREADS / WARP),
                            MOE_CHOOSE_THREADS, &how, &gather.routing));
        gather.routing.logits = NULL;
    }
    int64_t slots = job->gathered.rows;
    if (slots <= MOE_FEW_SLOTS) {
        *routed = job->experts <= MOE_ROW_THREADS;
        for (int i = 0; i < 2; i++)
            gather.tables[i] =
                op_tile_table(job->ops[i], slots, job->expected_m, job->op_workspaces[i]);
        return launch_step(steps, MOE_ROUTE_AND_GATHER, x->rows + *routed, MOE_ROW_THREADS, &how,
                           &gather);
    }
    NIB_TRY(
        launch_step(steps, MOE_SORT, job->experts + 1, MOE_SORT_THREADS, &how, &gather.routing));
    return launch_step(steps, MOE_GATHER, x->rows, row_threads(&gather.x), &how, &gather);
}

nib_status cuda_moe_sum(const void *steps, const moe_job *job) {
    const nib_moe_args *args = job->args;
    moe_sum_args sum = {
        .positions = job->positions,
        .weights = job->desc->weights_on_input ? NULL : moe_router_weights(job),
        .results = job->results.data,
        .results_stride = job->results.data_stride,
        .y = token_rows(args->y, args->y_stride, matrix_row_bytes(&job->results)),
        .top_k = job->desc->top_k,
    };
    launch how = {.pdl = true, .stream = args->stream};
    return launch_step(steps, MOE_SUM, args->x->rows, row_threads(&sum.y), &how, &sum);
}
