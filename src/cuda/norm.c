/* Loading and launching a norm's kernels. */
#include "cuda/norm.h"

#include "cuda/quantizer.h"
#include "input/norm_args.h"

#include <stdio.h>
#include <stdlib.h>

enum { MAX_CONFIGS = 1 + MAX_VARIANTS, MAX_SPECS = MAX_CONFIGS * NORM_VARIANTS };

typedef struct cuda_norm {
    gpu device;
    const norm_problem *problem;
    const cuda_quantizer *quantizer;
    int first_config; /* a quantiser with a consumer writes no standard form here */
    /* By the quantiser's configuration, less the first, and then by variant. */
    norm_tiling tilings[MAX_SPECS];
    const kernel *kernels[MAX_SPECS];
} cuda_norm;

/* The variants of a norm that writes this image, or none. */
static void list_variants(const norm_problem *problem, const input_config *image,
                          const profile *device, norm_tiling *tilings, kernel_spec *specs) {
    for (norm_variant i = 0; i < NORM_VARIANTS; i++) {
        tilings[i] = norm_tiling_of(&problem->desc, image, device, i);
        norm_kernel_spec(problem, image, &tilings[i], &specs[i]);
    }
}

static nib_status bundle_variants(const norm_problem *problem, const input_config *image,
                                  const char *folder) {
    norm_tiling tilings[NORM_VARIANTS];
    kernel_spec specs[NORM_VARIANTS];
    list_variants(problem, image, profile_of(problem->desc.target), tilings, specs);
    return kernels_write_bundle(specs, NORM_VARIANTS, folder, NULL);
}

static nib_status bundle_for_consumer(const norm_problem *problem, const gemm_problem *consumer,
                                      const char *folder) {
    plan_list list;
    plan_schedule all;
    NIB_TRY(plans_list(consumer, &list));
    nib_status status = schedule_make(consumer, &list, (const gemm_plan *[BUCKETS]){0}, &all);
    free(list.plans);
    for (int i = 0; status == NIB_OK && i < all.variant_count; i++) {
        input_config image = input_config_of(consumer, &all.variants[i].tiling, true);
        status = bundle_variants(problem, &image, folder);
    }
    return status;
}

nib_status cuda_norm_compile(const norm_problem *norm, const nib_weights_desc *consumer,
                             const nib_options *options, const char *folder) {
    if (!consumer)
        return bundle_variants(norm, NULL, folder);
    nib_options ranged = *options;
    gemm_problem p = problem_of(consumer, &ranged, profile_of(consumer->target));
    NIB_TRY(bundle_for_consumer(norm, &p, folder));
    for (ranged.range = 0; ranged.range <= NIB_RANGE_ANY;
         ranged.range = next_route_range(consumer, ranged.range)) {
        nib_status status = bundle_for_consumer(norm, &p, folder);
        if (status != NIB_ERROR_UNSUPPORTED) /* constraints may leave a range with no plan */
            NIB_TRY(status);
    }
    return NIB_OK;
}

nib_status cuda_norm_create(const norm_problem *problem, const void *quantizer, void **handle) {
    const cuda_quantizer *q = quantizer;
    cuda_norm norm = {.problem = problem, .quantizer = q, .first_config = q && q->consumer};
    NIB_TRY(gpu_of_target(problem->desc.target, &norm.device));
    kernel_spec specs[MAX_SPECS];
    int count = NORM_VARIANTS * (q ? quantizer_config_count(q) - norm.first_config : 1);
    for (int i = 0; i < count; i += NORM_VARIANTS) {
        const input_config *image = q ? &q->configs[norm.first_config + i / NORM_VARIANTS] : NULL;
        list_variants(problem, image, &norm.device.profile, &norm.tilings[i], &specs[i]);
    }
    NIB_TRY(kernels_load(&norm.device, specs, count, norm.kernels));
    return make_handle(&norm, sizeof norm, handle);
}

static bool moves_in_pieces(const nib_view *view, nib_format type, int piece) {
    int64_t bytes = format_get(type)->bits / 8;
    int64_t offsets = (intptr_t)view->data | view->sample_stride | view->bank_stride |
                      view->token_stride | view->stream_stride;
    return !view->data ||
           (view->column_stride == bytes && offsets % min_i64(16, piece * bytes) == 0);
}

/* The name of the first array that vectors cannot move, or NULL. */
static const char *strided_array(const nib_norm_desc *desc, const nib_norm_args *args, int piece) {
    const nib_view none = {0};
    const nib_view weight = {(void *)args->weight,
                             .column_stride = format_get(desc->weight_type)->bits / 8};
    const struct {
        const char *name;
        const nib_view *view;
        nib_format type;
    } arrays[] = {
        {"residual", &args->residual, desc->type},
        {"x", &args->x, desc->x_type},
        {"gates", desc->mixing == NIB_MIX_PRE_ELEMENTWISE ? &args->gates : &none, desc->x_type},
        {"weight", &weight, desc->weight_type},
        {"mixed", &args->mixed, desc->type},
        {"f32", &args->f32, NIB_F32},
        {"bf16", &args->bf16, NIB_BF16},
        {"f16", &args->f16, NIB_F16},
    };
    for (int i = 0; i < NIB_COUNT(arrays); i++)
        if (!moves_in_pieces(arrays[i].view, arrays[i].type, piece))
            return arrays[i].name;
    return NULL;
}

/* The workspace holds the values for an unfused quantiser, and then any scratch. */
typedef struct route {
    int config, index; /* in the quantiser's arrays and in the norm's */
    const char *strided;
    bool unfused;
    int64_t scratch_offset, workspace_bytes;
} route;

static route route_of(const cuda_norm *norm, const norm_job *job) {
    route r = {
        .config = job->image_rows ? quantizer_config_for(norm->quantizer, job->args.m)
                                  : norm->first_config,
        .strided = strided_array(&norm->problem->desc, &job->args, norm->tilings[0].piece),
    };
    int64_t values = all_banks(&job->args) * job->bank_values;
    int first = (r.config - norm->first_config) * NORM_VARIANTS;
    bool fills =
        values / norm->tilings[first + NORM_MANY].span >= norm->device.profile.multiprocessors;
    r.index = first + (r.strided ? NORM_STRIDED : fills ? NORM_MANY : NORM_FEW);
    const norm_tiling *t = &norm->tilings[r.index];
    r.unfused = job->image_rows && !t->segment;
    r.scratch_offset = r.unfused ? round_up(4 * values, 16) : 0;
    r.workspace_bytes = r.scratch_offset + (t->in_shared ? 0 : values / t->span * t->scratch_bytes);
    return r;
}

void cuda_norm_plan(const void *norm, const norm_job *job, nib_norm_plan *plan) {
    route r = route_of(norm, job);
    plan->fused = !r.unfused;
    plan->workspace_bytes = (size_t)r.workspace_bytes;
    if (r.unfused && r.strided)
        snprintf(plan->reason, sizeof plan->reason,
                 "%s has spaced columns, or rows that are not aligned to 16 bytes", r.strided);
    else if (r.unfused)
        snprintf(plan->reason, sizeof plan->reason, "the consumer's weights have a column order");
}

static nib_status check_pointers(const nib_norm_args *args) {
    NIB_TRY(gpu_check_pointer(args->residual.data, "residual.data"));
    NIB_TRY(gpu_check_pointer(args->x.data, "x.data"));
    NIB_TRY(gpu_check_pointer(args->gates.data, "gates.data"));
    NIB_TRY(gpu_check_pointer(args->combination.data, "combination.data"));
    NIB_TRY(gpu_check_pointer(args->gate_scales, "gate_scales"));
    NIB_TRY(gpu_check_pointer(args->gate_biases, "gate_biases"));
    NIB_TRY(gpu_check_pointer(args->weight, "weight"));
    NIB_TRY(gpu_check_pointer(args->mixed.data, "mixed.data"));
    NIB_TRY(gpu_check_pointer(args->f32.data, "f32.data"));
    NIB_TRY(gpu_check_pointer(args->bf16.data, "bf16.data"));
    NIB_TRY(gpu_check_pointer(args->f16.data, "f16.data"));
    NIB_TRY(gpu_check_pointer(args->image, "image"));
    NIB_TRY(gpu_check_pointer(args->tensor_scale, "tensor_scale"));
    NIB_TRY(gpu_check_pointer(args->workspace_bytes ? args->workspace : NULL, "workspace"));
    return args->to ? check_matrix_pointers(args->to, "to") : NIB_OK;
}

static norm_view view_of(nib_view v) {
    return (norm_view){v.data,         v.sample_stride, v.bank_stride,
                       v.token_stride, v.stream_stride, v.column_stride};
}

static repeating_array repeating(const float *values, int32_t count) {
    if (!values)
        return (repeating_array){0};
    return (repeating_array){values, UINT64_MAX / (uint64_t)count + 1, (unsigned)count};
}

static norm_view unquantized_view(const nib_norm_desc *desc, const norm_job *job) {
    int64_t stream = (int64_t)sizeof(float) * desc->width, token = stream * mixed_streams(desc);
    int64_t bank = token * job->args.tokens;
    return (norm_view){job->args.workspace, bank * job->args.banks, bank, token, stream,
                       sizeof(float)};
}

static norm_args norm_args_of(const norm_problem *problem, const norm_job *job) {
    const nib_norm_args *args = &job->args;
    return (norm_args){
        .residual = view_of(args->residual),
        .x = view_of(args->x),
        .gates = view_of(args->gates),
        .combination = view_of(args->combination),
        .weight = args->weight,
        .gate_scales = repeating(args->gate_scales, args->gate_scale_count),
        .gate_biases = repeating(args->gate_biases, args->gate_bias_count),
        .gate_in = {problem->gate_in.scale, problem->gate_in.bias},
        .gate_out = {problem->gate_out.scale, problem->gate_out.bias},
        .scale = {problem->scale.scale, problem->scale.bias},
        .epsilon = problem->desc.epsilon,
        .normalises = job_normalises(job),
        .mixed = view_of(args->mixed),
        .f32 = view_of(args->f32),
        .bf16 = view_of(args->bf16),
        .f16 = view_of(args->f16),
    };
}

nib_status cuda_norm_run(const void *handle, const norm_job *job) {
    const cuda_norm *norm = handle;
    const cuda_quantizer *q = norm->quantizer;
    const nib_norm_desc *desc = &norm->problem->desc;
    const nib_norm_args *args = &job->args;
    NIB_TRY(gpu_enter(&norm->device));
    NIB_TRY(check_pointers(args));
    route r = route_of(norm, job);
    const norm_tiling *t = &norm->tilings[r.index];

    nib_matrix values = {.encoding = {NIB_F32},
                         .rows = job->image_rows,
                         .cols = desc->image_cols,
                         .data = args->workspace,
                         .data_stride = (int64_t)sizeof(float) * desc->image_cols,
                         .tensor_scales = args->tensor_scale};
    input_job image = {.x = &values,
                       .to = args->to,
                       .prepared = args->image,
                       .column_order = q && q->consumer ? op_column_order(q->consumer) : NULL,
                       .pdl = true,
                       .stream = args->stream,
                       .banks = all_banks(args)};
    norm_args all = norm_args_of(norm->problem, job);
    if (!t->in_shared)
        all.scratch = (unsigned char *)args->workspace + r.scratch_offset;
    if (r.unfused)
        all.unquantized = unquantized_view(desc, job);
    else if (q && job->image_rows)
        all.image = input_args_of(&q->configs[r.config], &image);
    launch how = {
        .grid = {(unsigned)(job->bank_values / t->span), args->banks, args->samples},
        .threads = t->threads,
        .smem_bytes = t->in_shared ? (int)t->scratch_bytes : 0,
        .pdl = desc->pdl,
        .stream = args->stream,
    };
    NIB_TRY(kernel_launch(norm->kernels[r.index], &how, &all));
    if (!q || !r.unfused)
        return NIB_OK;
    return input_launch(&norm->device, q->kernels[r.config], &q->configs[r.config], &image);
}
