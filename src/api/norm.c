/* Norms: their descriptors, and the checks of a run. */
#include "api/handles.h"
#include "format/mmq.h"

#include <math.h>
#include <stdlib.h>

/* Kernels count a token's values in 32 bits, and spread banks and samples over their grid. */
enum { MAX_STREAMS = 1024, MAX_VALUES = 1 << 24, MAX_BANKS = 65535 };

struct nib_norm {
    norm_problem problem;
    void *impl;
};

/* Adding -0 changes no value, not even a zero's sign. */
static nib_status take_affine(const char *field, const nib_affine **given, nib_affine *affine) {
    *affine = *given ? **given : (nib_affine){1, 0};
    *given = NULL;
    if (affine->bias == 0)
        affine->bias = -0.0F;
    if (isfinite(affine->scale) && isfinite(affine->bias))
        return NIB_OK;
    return BAD_ARGUMENT("desc->%s is (%g, %g); both must be finite", field, affine->scale,
                        affine->bias);
}

static nib_status complete_mixing(norm_problem *problem) {
    nib_norm_desc *desc = &problem->desc;
    NIB_TRY(check_enum("desc->", "mixing", NAME_MIXING, desc->mixing));
    NIB_TRY(check_enum("desc->", "gate", NAME_GATE, desc->gate));
    NIB_TRY(
        complete_count("desc->", "streams", &desc->streams, 1,
                       mixing_sums_streams(desc->mixing) ? NIB_MAX_MIXED_STREAMS : MAX_STREAMS));
    NIB_TRY(check_integer("desc->", "width", desc->width, 1, MAX_VALUES / desc->streams));
    NIB_TRY(complete_type("desc->", "type", &desc->type, NIB_F32));
    NIB_TRY(complete_type("desc->", "x_type", &desc->x_type, desc->type));
    if (desc->gate && !mixing_has_gates(desc->mixing))
        return BAD_ARGUMENT("desc->gate is %s, but mixing %s has no gates; it must be 0",
                            enum_name(NAME_GATE, desc->gate), enum_name(NAME_MIXING, desc->mixing));
    if (!desc->gate && (desc->gate_in || desc->gate_out))
        return BAD_ARGUMENT("desc->%s is given; with gates that are given it must be NULL",
                            desc->gate_in ? "gate_in" : "gate_out");
    NIB_TRY(take_affine("gate_in", &desc->gate_in, &problem->gate_in));
    return take_affine("gate_out", &desc->gate_out, &problem->gate_out);
}

static nib_status complete_normalising(norm_problem *problem) {
    nib_norm_desc *desc = &problem->desc;
    NIB_TRY(complete_count("desc->", "group", &desc->group, desc->width, MAX_VALUES));
    NIB_TRY(check_epsilon(desc->epsilon));
    NIB_TRY(check_integer("desc->", "weight_count", desc->weight_count, 0, MAX_VALUES));
    if (desc->weight_count % desc->group)
        return BAD_ARGUMENT("desc->weight_count is %d; it must be a multiple of the group, %d",
                            desc->weight_count, desc->group);
    NIB_TRY(complete_type("desc->", "weight_type", &desc->weight_type, desc->type));
    if (desc->weight_count && desc->scale)
        return BAD_ARGUMENT("desc->weight_count and desc->scale are both given; give at most one");
    return take_affine("scale", &desc->scale, &problem->scale);
}

static nib_status complete_image(norm_problem *problem) {
    nib_norm_desc *desc = &problem->desc;
    if (!desc->quantizer) {
        NIB_TRY(check_integer("with no quantizer, desc->", "image_cols", desc->image_cols, 0, 0));
        desc->image_cols = desc->group;
        return NIB_OK;
    }
    const nib_quantizer_desc *image = problem->image = &desc->quantizer->desc;
    if (image->target != desc->target)
        return BAD_ARGUMENT("desc->target is %s; it must be the quantiser's, %s",
                            nib_target_name(desc->target), nib_target_name(image->target));
    if (image->activation)
        return BAD_ARGUMENT("desc->quantizer has activation %s; a norm's must have none",
                            enum_name(NAME_ACTIVATION, image->activation));
    NIB_TRY(check_activation_encoding("desc->quantizer's encoding", &image->to));
    int32_t k = image->consumer ? (int32_t)image->consumer->weights->desc.k : desc->group;
    NIB_TRY(complete_count("desc->", "image_cols", &desc->image_cols, k, MAX_VALUES));
    if (image->consumer)
        NIB_TRY(check_integer("desc->", "image_cols", desc->image_cols, k, k));
    NIB_TRY(check_image_cols(image, "desc->image_cols", desc->image_cols));
    return check_integer("", "the least common multiple of desc->group and desc->image_cols",
                         lcm_i64(desc->group, desc->image_cols), 1, MAX_VALUES);
}

static nib_status norm_intake(const nib_norm_desc *desc, norm_problem *problem) {
    *problem = (norm_problem){0};
    NIB_TRY(struct_read("desc", desc, SIZE_THROUGH(nib_norm_desc, pdl), &problem->desc,
                        sizeof problem->desc));
    NIB_TRY(check_enum("desc->", "target", NAME_TARGET, problem->desc.target));
    NIB_TRY(complete_mixing(problem));
    NIB_TRY(complete_normalising(problem));
    return complete_image(problem);
}

nib_status nib_norm_compile(const nib_norm_desc *desc, const nib_weights_desc *consumer,
                            const nib_options *options, const char *folder) {
    DEFAULT_FLOAT_MODE();
    norm_problem problem;
    NIB_TRY(norm_intake(desc, &problem));
    REQUIRE(folder);
    if (problem.image)
        return BAD_ARGUMENT("desc->quantizer is given; it must be NULL, as consumer stands for it");
    if (problem.desc.target == NIB_CPU)
        return UNSUPPORTED(NOTHING_TO_COMPILE);
    if (!consumer)
        return QUIETLY(cuda_norm_compile(&problem, NULL, NULL, folder));
    nib_weights_desc weights;
    nib_options settings;
    NIB_TRY(weights_desc_intake(consumer, &weights));
    NIB_TRY(options_intake(&weights, options, &settings));
    if (weights.target != problem.desc.target)
        return BAD_ARGUMENT("consumer->target is %s; it must be the norm's, %s",
                            nib_target_name(weights.target), nib_target_name(problem.desc.target));
    NIB_TRY(check_integer("consumer->", "n", weights.n, 1, MAX_EXTENT));
    NIB_TRY(check_integer("", "the least common multiple of desc->group and consumer->k",
                          lcm_i64(problem.desc.group, weights.k), 1, MAX_VALUES));
    problem.desc.image_cols = (int32_t)weights.k;
    return QUIETLY(cuda_norm_compile(&problem, &weights, &settings, folder));
}

nib_status nib_norm_create(const nib_norm_desc *desc, nib_norm **norm) {
    DEFAULT_FLOAT_MODE();
    REQUIRE(norm);
    *norm = NULL;
    norm_problem problem;
    NIB_TRY(norm_intake(desc, &problem));

    nib_norm *created = malloc(sizeof *created);
    CHECK_ALLOCATED(created);
    created->problem = problem;
    nib_quantizer *quantizer = (nib_quantizer *)problem.desc.quantizer;
    nib_status status = QUIETLY(
        backend_of(problem.desc.target)
            ->norm_create(&created->problem, quantizer ? quantizer->impl : NULL, &created->impl));
    if (status != NIB_OK) {
        free(created);
        return status;
    }
    if (quantizer)
        quantizer->references++;
    *norm = created;
    return NIB_OK;
}

void nib_norm_destroy(nib_norm *norm) {
    if (!norm)
        return;
    free(norm->impl);
    nib_quantizer_destroy((nib_quantizer *)norm->problem.desc.quantizer);
    free(norm);
}

/* ---- A run ---- */

typedef struct view_shape {
    nib_format type;
    int64_t streams, columns;
} view_shape;

/* An axis of one element has no use for a stride, and gets its default. */
static nib_status complete_view(const nib_norm_desc *desc, const nib_norm_args *args,
                                const char *owner, nib_view *view, view_shape shape) {
    const struct {
        const char *field;
        int64_t *stride, extent;
    } axes[] = {
        {"column_stride", &view->column_stride, shape.columns},
        {"stream_stride", &view->stream_stride, shape.streams},
        {"token_stride", &view->token_stride, args->tokens},
        {"bank_stride", &view->bank_stride, args->banks},
        {"sample_stride", &view->sample_stride, args->samples},
    };
    int64_t whole = format_get(shape.type)->bits / 8;
    int alignment = desc->target == NIB_CPU ? 1 : (int)whole;
    NIB_TRY(check_aligned(owner, "data", view->data, alignment));
    for (int i = 0; i < NIB_COUNT(axes); i++) {
        int64_t *stride = axes[i].stride;
        if (!*stride || axes[i].extent == 1)
            *stride = whole;
        NIB_TRY(check_integer(owner, axes[i].field, *stride, 1, 4 * MAX_AREA / axes[i].extent));
        NIB_TRY(check_multiple(owner, axes[i].field, *stride, alignment));
        whole = *stride * axes[i].extent;
    }
    return NIB_OK;
}

static nib_status complete_input(const nib_norm_desc *desc, const nib_norm_args *args,
                                 const char *owner, nib_view *view, bool needed, view_shape shape) {
    if (!needed && view->data)
        return BAD_ARGUMENT("%sdata is given; with mixing %s it must be NULL", owner,
                            enum_name(NAME_MIXING, desc->mixing));
    if (!needed)
        return NIB_OK;
    NIB_TRY(check_given(owner, "data", view->data));
    return complete_view(desc, args, owner, view, shape);
}

static nib_status check_gate_array(const nib_norm_desc *desc, const char *field, const float *array,
                                   const char *count_field, int32_t count) {
    if (!array)
        return NIB_OK;
    if (!desc->gate || desc->mixing == NIB_MIX_PRE_ELEMENTWISE)
        return BAD_ARGUMENT("args->%s is given; it must be NULL unless gates are computed, one to "
                            "a stream",
                            field);
    NIB_TRY(check_aligned("args->", field, array, sizeof *array));
    return check_integer("args->", count_field, count, 1, MAX_EXTENT);
}

static int64_t gate_columns(const nib_norm_desc *desc) {
    return desc->mixing == NIB_MIX_PRE_ELEMENTWISE ? desc->width : 1;
}

static nib_status complete_inputs(const nib_norm_desc *desc, nib_norm_args *args) {
    int64_t streams = desc->streams, width = desc->width;
    NIB_TRY(complete_input(desc, args, "args->residual.", &args->residual, true,
                           (view_shape){desc->type, streams, width}));
    NIB_TRY(complete_input(desc, args, "args->x.", &args->x, mixing_has_x(desc->mixing),
                           (view_shape){desc->x_type, 1, width}));
    NIB_TRY(complete_input(desc, args, "args->gates.", &args->gates, mixing_has_gates(desc->mixing),
                           (view_shape){gate_type(desc), streams, gate_columns(desc)}));
    NIB_TRY(complete_input(desc, args, "args->combination.", &args->combination,
                           desc->mixing == NIB_MIX_POST_COMBINED,
                           (view_shape){NIB_F32, streams, streams}));
    NIB_TRY(check_gate_array(desc, "gate_scales", args->gate_scales, "gate_scale_count",
                             args->gate_scale_count));
    NIB_TRY(check_gate_array(desc, "gate_biases", args->gate_biases, "gate_bias_count",
                             args->gate_bias_count));
    if (!args->weight != !desc->weight_count)
        return BAD_ARGUMENT("args->weight is %s, but desc->weight_count is %d",
                            args->weight ? "given" : "NULL", desc->weight_count);
    return check_aligned("args->", "weight", args->weight,
                         desc->target == NIB_CPU ? 1 : format_get(desc->weight_type)->bits / 8);
}

static nib_status complete_outputs(const nib_norm_desc *desc, nib_norm_args *args) {
    const struct {
        const char *owner;
        nib_view *view;
        nib_format type;
    } outputs[] = {
        {"args->mixed.", &args->mixed, desc->type},
        {"args->f32.", &args->f32, NIB_F32},
        {"args->bf16.", &args->bf16, NIB_BF16},
        {"args->f16.", &args->f16, NIB_F16},
    };
    for (int i = 0; i < NIB_COUNT(outputs); i++) {
        if (!outputs[i].view->data)
            continue;
        if (outputs[i].view->data == args->residual.data && mixing_sums_streams(desc->mixing))
            return BAD_ARGUMENT("%sdata is the residual's; mixing %s cannot work in place",
                                outputs[i].owner, enum_name(NAME_MIXING, desc->mixing));
        NIB_TRY(complete_view(desc, args, outputs[i].owner, outputs[i].view,
                              (view_shape){outputs[i].type, mixed_streams(desc), desc->width}));
    }
    return NIB_OK;
}

/* Leaves in `args` only the bytes that the run writes. */
static nib_status complete_image_bytes(nib_norm_args *args, const char *query, size_t needed) {
    size_t given = args->image_bytes;
    args->image_bytes = needed;
    return check_buffer("args->image", args->image, "args->image_bytes", given, query, needed);
}

static nib_status complete_prepared(const nib_quantizer *quantizer, norm_job *job) {
    nib_norm_args *args = &job->args;
    const nib_op *op = quantizer->desc.consumer;
    if (!args->m)
        args->m = job->image_rows / output_rows(&op->weights->desc, op->options.layout, 1);
    NIB_TRY(prepared_image_intake(quantizer, "the image's rows", job->image_rows, &args->m));
    if (!op->impl)
        job->image_rows = 0;
    return complete_image_bytes(args, prepared_size_query(quantizer),
                                op_prepared_size(op, args->m));
}

static nib_status complete_run_image(const norm_problem *problem, norm_job *job, nib_matrix *to) {
    const nib_quantizer_desc *image = problem->image;
    nib_norm_args *args = &job->args;
    bool prepares = image && image->consumer, opaque = prepares || (image && image->mmq);
    if (args->to && (!image || opaque))
        return BAD_ARGUMENT(
            "args->to is given; it needs a quantiser with no consumer, layer or mmq");
    if (args->image && !opaque)
        return BAD_ARGUMENT(
            "args->image is given; it needs a quantiser with a consumer, layer or mmq");
    if (args->tensor_scale && !(prepares && encoding_needs_outer_scale(&image->to)))
        return BAD_ARGUMENT("args->tensor_scale is given; it must be NULL unless the image is the "
                            "prepared form of a format with an outer scale");
    NIB_TRY(check_aligned("args->", "tensor_scale", args->tensor_scale, sizeof(float)));
    if (!args->to && !args->image)
        return NIB_OK;

    int64_t cols = problem->desc.image_cols;
    job->image_rows = all_banks(args) * job->bank_values / cols;
    NIB_TRY(check_integer("", "the image's rows", job->image_rows, 0, MAX_EXTENT));
    if (prepares)
        return complete_prepared(problem->desc.quantizer, job);
    if (opaque)
        return complete_image_bytes(args, "nib_mmq_size",
                                    mmq_bytes(image->mmq, job->image_rows, cols));
    NIB_TRY(standard_image_intake(problem->desc.quantizer, args->to, job->image_rows, cols, to));
    args->to = to;
    return NIB_OK;
}

static nib_status job_intake(const nib_norm *norm, const nib_norm_args *given, norm_job *job,
                             nib_matrix *to) {
    REQUIRE(norm);
    const nib_norm_desc *desc = &norm->problem.desc;
    nib_norm_args *args = &job->args;
    *job = (norm_job){0};
    NIB_TRY(struct_read("args", given, SIZE_THROUGH(nib_norm_args, stream), args, sizeof *args));
    NIB_TRY(check_integer("args->", "tokens", args->tokens, 0, MAX_EXTENT / desc->streams));
    NIB_TRY(complete_count("args->", "banks", &args->banks, 1, MAX_BANKS));
    NIB_TRY(complete_count("args->", "samples", &args->samples, 1, MAX_BANKS));
    job->bank_values = args->tokens * mixed_streams(desc) * desc->width;
    if (!job->bank_values)
        return NIB_OK;
    NIB_TRY(check_area("banks x their values", all_banks(args), job->bank_values));
    if (job->bank_values % desc->group || job->bank_values % desc->image_cols)
        return BAD_ARGUMENT("args->tokens is %" PRId64 ", so a bank has %" PRId64
                            " values; they must be whole groups of %d and whole image rows of %d",
                            args->tokens, job->bank_values, desc->group, desc->image_cols);
    NIB_TRY(check_integer("", "a bank's groups", job->bank_values / desc->group, 1, MAX_EXTENT));
    NIB_TRY(complete_inputs(desc, args));
    NIB_TRY(complete_outputs(desc, args));
    return complete_run_image(&norm->problem, job, to);
}

static nib_norm_plan plan_of(const nib_norm *norm, const norm_job *job) {
    nib_norm_plan plan = {.size = sizeof plan, .fused = true};
    if (job->bank_values)
        backend_of(norm->problem.desc.target)->norm_plan(norm->impl, job, &plan);
    return plan;
}

nib_status nib_norm_plan_for(const nib_norm *norm, const nib_norm_args *args, nib_norm_plan *plan) {
    DEFAULT_FLOAT_MODE();
    norm_job job;
    nib_matrix to;
    NIB_TRY(job_intake(norm, args, &job, &to));
    NIB_TRY(check_struct_size("plan", plan, SIZE_THROUGH(nib_norm_plan, workspace_bytes)));
    nib_norm_plan full = plan_of(norm, &job);
    struct_write(plan, plan->size, &full, sizeof full);
    return NIB_OK;
}

/* An element of R, or of x if it serves one stream, is read before its results are written. */
static nib_status check_memory(const nib_norm_desc *desc, const nib_norm_args *args,
                               size_t workspace_bytes) {
    int64_t streams = desc->streams, width = desc->width;
    memory_use use;
    use.count = 0;
#define USE_VIEW(access, view, type, streams, columns)                                             \
    use_view(&use, access, "args->" #view, &args->view, type,                                      \
             (int64_t[]){columns, streams, args->tokens, args->banks, args->samples})
    USE_VIEW(RESULT, mixed, desc->type, mixed_streams(desc), width);
    USE_VIEW(RESULT, f32, NIB_F32, mixed_streams(desc), width);
    USE_VIEW(RESULT, bf16, NIB_BF16, mixed_streams(desc), width);
    USE_VIEW(RESULT, f16, NIB_F16, mixed_streams(desc), width);
    USE_VIEW(mixing_sums_streams(desc->mixing) ? READ : READ_IN_PLACE, residual, desc->type,
             streams, width);
    USE_VIEW(streams > 1 ? READ : READ_IN_PLACE, x, desc->x_type, 1, width);
    USE_VIEW(READ, gates, gate_type(desc), streams, gate_columns(desc));
    USE_VIEW(READ, combination, NIB_F32, streams, streams);
    if (args->to)
        use_matrix(&use, format_is_float(args->to->encoding.format) ? RESULT : WRITTEN, "to->",
                   args->to);
    use_bytes(&use, WRITTEN, "args->image", args->image, args->image_bytes);
    use_bytes(&use, WRITTEN, "args->workspace", args->workspace, workspace_bytes);
    use_bytes(&use, READ, "args->weight", args->weight,
              (size_t)desc->weight_count * FORMATS[desc->weight_type].bits / 8);
    use_bytes(&use, READ, "args->gate_scales", args->gate_scales,
              4 * (size_t)args->gate_scale_count);
    use_bytes(&use, READ, "args->gate_biases", args->gate_biases,
              4 * (size_t)args->gate_bias_count);
    use_bytes(&use, READ, "args->tensor_scale", args->tensor_scale, 4);
    return check_overlaps(&use);
}

nib_status nib_norm_run(const nib_norm *norm, const nib_norm_args *args) {
    DEFAULT_FLOAT_MODE();
    norm_job job;
    nib_matrix to;
    NIB_TRY(job_intake(norm, args, &job, &to));
    if (!job.bank_values)
        return NIB_OK;
    size_t workspace_bytes = plan_of(norm, &job).workspace_bytes;
    NIB_TRY(check_buffer("args->workspace", job.args.workspace, "args->workspace_bytes",
                         job.args.workspace_bytes, "nib_norm_plan_for", workspace_bytes));
    NIB_TRY(check_memory(&norm->problem.desc, &job.args, workspace_bytes));
    return backend_of(norm->problem.desc.target)->norm_run(norm->impl, &job);
}
