/* Mix, normalise and quantise. A span is the shortest stretch of V that holds whole groups and
 * whole rows of the image. Each task keeps one at a time in the workspace, where it stays in the
 * cache. */
#include "cpu/norm.h"

#include "format/codec.h"

enum { RUN = 256, MAX_TASKS = 64, LINE_FLOATS = 16 };

typedef struct cpu_norm {
    const norm_problem *problem;
    const cpu_quantizer *quantizer;
    int64_t span;
} cpu_norm;

typedef struct norm_run {
    const norm_problem *problem;
    const norm_job *job;
    cpu_image image;
    int64_t span, spans, tasks;
    const cpu_kernels *kernels;
} norm_run;

/* Up to RUN neighbouring columns of one stream of V. */
typedef struct column_run {
    int64_t bank, token, stream, column;
    int count;
} column_run;

/* The run that starts at value `index` of all banks, and ends by value `end`. */
static column_run run_at(const norm_run *r, int64_t index, int64_t end) {
    const nib_norm_desc *desc = &r->problem->desc;
    int64_t row = index % r->job->bank_values / desc->width, column = index % desc->width;
    return (column_run){index / r->job->bank_values, row / mixed_streams(desc),
                        row % mixed_streams(desc), column,
                        (int)min_i64(min_i64(RUN, end - index), desc->width - column)};
}

static char *address_in(const norm_run *r, const nib_view *view, column_run at) {
    int32_t banks = r->job->args.banks;
    return (char *)view->data + at.bank / banks * view->sample_stride +
           at.bank % banks * view->bank_stride + at.token * view->token_stride +
           at.stream * view->stream_stride + at.column * view->column_stride;
}

/* The usual cases have loops of their own, which the compiler vectorises. */
static void load_floats(const char *from, int64_t stride, nib_format type, int count,
                        float *values) {
    if (type == NIB_F32 && stride == sizeof(float))
        memcpy(values, from, count * sizeof(float));
    else if (type == NIB_BF16 && stride == sizeof(uint16_t))
        for (int i = 0; i < count; i++)
            values[i] = float_load(from, i, NIB_BF16);
    else
        for (int i = 0; i < count; i++)
            values[i] = float_load(from + i * stride, 0, type);
}

static void load_run(const norm_run *r, const nib_view *view, nib_format type, column_run at,
                     int64_t stream, float *values) {
    at.stream = stream;
    load_floats(address_in(r, view, at), view->column_stride, type, at.count, values);
}

static void store_run(const norm_run *r, const nib_view *view, nib_format type, column_run at,
                      const float *values) {
    if (!view->data)
        return;
    char *to = address_in(r, view, at);
    if (type == NIB_F32 && view->column_stride == sizeof(float))
        memcpy(to, values, at.count * sizeof(float));
    else if (type == NIB_BF16 && view->column_stride == sizeof(uint16_t))
        for (int i = 0; i < at.count; i++)
            float_store(to, i, NIB_BF16, values[i]);
    else
        for (int i = 0; i < at.count; i++)
            float_store(to + i * view->column_stride, 0, type, values[i]);
}

static float gate_of(const norm_problem *p, float u, float scale, float bias) {
    if (!p->desc.gate)
        return u;
    float z = fmaf(p->gate_in.scale, u, p->gate_in.bias) * scale + bias;
    float squashed = (p->desc.gate == NIB_GATE_SILU ? z : 1) / (1 + expf(-z));
    return fmaf(p->gate_out.scale, squashed, p->gate_out.bias);
}

static float coefficient_at(const norm_run *r, const nib_view *view, column_run at, int64_t stream,
                            int64_t column) {
    return float_load(address_in(r, view, (column_run){at.bank, at.token, stream, column}), 0,
                      NIB_F32);
}

static float stream_gate(const norm_run *r, column_run at, int64_t stream) {
    const nib_norm_args *args = &r->job->args;
    int64_t index = at.token * r->problem->desc.streams + stream;
    return gate_of(r->problem, coefficient_at(r, &args->gates, at, stream, 0),
                   args->gate_scales ? args->gate_scales[index % args->gate_scale_count] : 1,
                   args->gate_biases ? args->gate_biases[index % args->gate_bias_count] : 0);
}

static void add_source(const norm_run *r, column_run at, int64_t stream, float *restrict sums) {
    const nib_norm_desc *desc = &r->problem->desc;
    const nib_norm_args *args = &r->job->args;
    float source[RUN];
    load_run(r, &args->residual, desc->type, at, stream, source);
    if (desc->mixing == NIB_MIX_PRE_ELEMENTWISE) {
        float gates[RUN];
        load_run(r, &args->gates, desc->x_type, at, stream, gates);
        for (int i = 0; i < at.count; i++)
            sums[i] += gate_of(r->problem, gates[i], 1, 0) * source[i];
        return;
    }
    float factor = desc->mixing == NIB_MIX_PRE ? stream_gate(r, at, stream)
                   : args->combination.data
                       ? coefficient_at(r, &args->combination, at, stream, at.stream)
                       : 1;
    for (int i = 0; i < at.count; i++)
        sums[i] += factor * source[i];
}

static void mix_run(const norm_run *r, column_run at, float *values) {
    const nib_norm_desc *desc = &r->problem->desc;
    const nib_norm_args *args = &r->job->args;
    if (desc->mixing == NIB_MIX_NONE) {
        load_run(r, &args->residual, desc->type, at, at.stream, values);
        return;
    }
    if (mixing_has_x(desc->mixing)) {
        load_run(r, &args->x, desc->x_type, at, 0, values);
        float gate = mixing_has_gates(desc->mixing) ? stream_gate(r, at, at.stream) : 1;
        for (int i = 0; i < at.count; i++)
            values[i] *= gate;
    } else {
        memset(values, 0, at.count * sizeof *values);
    }
    if (mixing_sums_streams(desc->mixing))
        for (int32_t stream = 0; stream < desc->streams; stream++)
            add_source(r, at, stream, values);
    else
        add_source(r, at, at.stream, values);
    if (desc->type == NIB_BF16)
        for (int i = 0; i < at.count; i++)
            values[i] = float_round(values[i], NIB_BF16);
    else if (desc->type == NIB_F16)
        for (int i = 0; i < at.count; i++)
            values[i] = float_round(values[i], NIB_F16);
}

static float factor_of(const nib_norm_desc *desc, const float *values) {
    double total = 0;
    for (int32_t first = 0; first < desc->group; first += RUN) {
        int32_t end = (int32_t)min_i64(first + RUN, desc->group);
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int32_t i = first; i < end; i++)
            sum += values[i] * values[i];
        total += sum;
    }
    return (float)(1 / sqrt(total / desc->group + desc->epsilon));
}

/* `index` is that of the group's first value. */
static void normalise_group(const norm_run *r, int64_t index, float *values) {
    const nib_norm_desc *desc = &r->problem->desc;
    nib_affine scale = r->problem->scale;
    float factor = factor_of(desc, values);
    for (int32_t i = 0; i < desc->group; i++)
        values[i] *= factor;
    if (scale.bias != 0)
        for (int32_t i = 0; i < desc->group; i++)
            values[i] = fmaf(scale.scale, values[i], scale.bias);
    else if (scale.scale != 1)
        for (int32_t i = 0; i < desc->group; i++)
            values[i] *= scale.scale;
    if (!desc->weight_count)
        return;
    int64_t bytes = format_get(desc->weight_type)->bits / 8;
    const char *from = (const char *)r->job->args.weight +
                       index % r->job->bank_values % desc->weight_count * bytes;
    for (int32_t first = 0; first < desc->group; first += RUN) {
        float weights[RUN];
        int count = (int)min_i64(RUN, desc->group - first);
        load_floats(from + first * bytes, bytes, desc->weight_type, count, weights);
        for (int i = 0; i < count; i++)
            values[first + i] *= weights[i];
    }
}

static void read_row(void *context, int64_t row, int64_t col, int count, float *values) {
    (void)row;
    memcpy(values, (const float *)context + col, count * sizeof *values);
}

static void write_image_row(const norm_run *r, float *values, int64_t row) {
    const nib_matrix *to = &r->image.matrix;
    if (is_plain_q8_1(&r->image))
        r->kernels->quantize_q8_1(values, NIB_F32, to->cols / BLOCK, matrix_row(to, row));
    else
        cpu_write_image_row(&r->image, &(value_source){read_row, values}, row);
}

static void do_span(const norm_run *r, int64_t first, float *values) {
    const nib_norm_desc *desc = &r->problem->desc;
    const nib_norm_args *args = &r->job->args;
    column_run at;
    for (int64_t i = 0; i < r->span; i += at.count) {
        at = run_at(r, first + i, first + r->span);
        mix_run(r, at, values + i);
        store_run(r, &args->mixed, desc->type, at, values + i);
    }
    if (!job_normalises(r->job))
        return;
    for (int64_t i = 0; i < r->span; i += desc->group)
        normalise_group(r, first + i, values + i);
    for (int64_t i = 0; i < r->span; i += at.count) {
        at = run_at(r, first + i, first + r->span);
        store_run(r, &args->f32, NIB_F32, at, values + i);
        store_run(r, &args->bf16, NIB_BF16, at, values + i);
        store_run(r, &args->f16, NIB_F16, at, values + i);
    }
    for (int64_t i = 0; i < r->span && r->job->image_rows; i += desc->image_cols)
        write_image_row(r, values + i, (first + i) / desc->image_cols);
}

static void norm_task(void *argument, int64_t task) {
    const norm_run *r = argument;
    float *values = (float *)r->job->args.workspace + task * round_up(r->span, LINE_FLOATS);
    for (int64_t i = task * r->spans / r->tasks; i < (task + 1) * r->spans / r->tasks; i++)
        do_span(r, i * r->span, values);
}

static norm_run run_of(const cpu_norm *norm, const norm_job *job) {
    int64_t spans = all_banks(&job->args) * job->bank_values / norm->span;
    return (norm_run){norm->problem, job, .span = norm->span, .spans = spans,
                      .tasks = min_i64(spans, MAX_TASKS)};
}

static cpu_image start_image(const cpu_norm *norm, const norm_job *job) {
    const nib_norm_args *args = &job->args;
    nib_matrix values = {.rows = job->image_rows,
                         .cols = norm->problem->desc.image_cols,
                         .tensor_scales = args->tensor_scale};
    return cpu_start_image(norm->quantizer,
                           &(image_job){&values, args->to, args->image, args->m, all_banks(args)});
}

nib_status cpu_norm_create(const norm_problem *problem, const void *quantizer, void **norm) {
    cpu_norm made = {problem, quantizer, lcm_i64(problem->desc.group, problem->desc.image_cols)};
    return make_handle(&made, sizeof made, norm);
}

void cpu_norm_plan(const void *norm, const norm_job *job, nib_norm_plan *plan) {
    norm_run r = run_of(norm, job);
    plan->workspace_bytes = r.tasks * round_up(r.span, LINE_FLOATS) * sizeof(float);
}

nib_status cpu_norm_run(const void *handle, const norm_job *job) {
    const cpu_norm *norm = handle;
    norm_run r = run_of(norm, job);
    const nib_options *threads = quantizer_threads(norm->quantizer);
    r.kernels = cpu_level_of(threads)->kernels;
    if (norm->quantizer && job->image_rows)
        r.image = start_image(norm, job);
    double work_per_value = job->image_rows ? 20 : 3;
    cpu_parallel(threads, norm_task, &r, r.tasks, work_per_value * (double)(r.spans * r.span));
    return NIB_OK;
}
