/* Activation functions, and quantisation after them. */
#include "cpu/norm.h"
#include "format/codec.h"
#include "format/quantize.h"

static float silu(float x) { return x / (1 + expf(-x)); }

static float swiglu_clamped(float gate, float up, nib_format type) {
    const float limit = 7;
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
    float sigmoid = float_round(1 / (1 + expf(-float_round(1.702F * gate, type))), type);
    return float_round(up + 1, type) * float_round(gate * sigmoid, type);
}

float cpu_activate(nib_activation activation, float x, float up, nib_format step_type) {
    switch (activation) {
    case NIB_ACT_SILU:
        return float_round(silu(x), step_type);
    case NIB_ACT_GELU:
        return float_round(0.5F * x * (1 + erff(x * 0.70710678F)), step_type);
    case NIB_ACT_RELU2:
        return x < 0 ? 0 : float_round(x * x, step_type);
    case NIB_ACT_SWIGLU:
        return float_round(float_round(silu(x), step_type) * up, step_type);
    case NIB_ACT_SWIGLU_CLAMPED:
        return float_round(swiglu_clamped(x, up, step_type), step_type);
    default:
        return x;
    }
}

typedef struct quantize_job {
    const nib_quantizer_desc *desc;
    const nib_matrix *x, *to;
    int64_t task_rows;
    const cpu_kernels *kernels;
} quantize_job;

void cpu_read_activated(const nib_quantizer_desc *desc, const nib_matrix *x, int64_t row,
                        int64_t col, int count, float *values) {
    const void *data = matrix_row(x, row);
    nib_format type = x->encoding.format;
    if (!desc->activation) {
        for (int i = 0; i < count; i++)
            values[i] = float_load(data, col + i, type);
        return;
    }
    for (int i = 0; i < count; i++) {
        float pair[2] = {0, 0};
        for (int half = 0; half < (desc->halves ? 2 : 1); half++)
            pair[half] =
                float_load(data, half_index(desc->halves, x->cols / 2, col + i, half), type);
        values[i] =
            cpu_activate(desc->activation, pair[0], pair[1], desc->precise ? type : NIB_F32);
    }
}

static void read_activated(const void *context, int64_t row, int64_t col, int count,
                           float *values) {
    const quantize_job *job = context;
    cpu_read_activated(job->desc, job->x, row, col, count, values);
}

static void quantize_q8_1_row(const quantize_job *job, int64_t row) {
    uint8_t *to = matrix_row(job->to, row);
    int64_t blocks = job->to->cols / BLOCK;
    if (!job->desc->activation) {
        job->kernels->quantize_q8_1(matrix_row(job->x, row), job->x->encoding.format, blocks, to);
        return;
    }
    for (int64_t block = 0; block < blocks; block++) {
        float values[BLOCK];
        read_activated(job, row, block * BLOCK, BLOCK, values);
        job->kernels->quantize_q8_1(values, NIB_F32, 1, to + block * Q8_1_BYTES);
    }
}

static void quantize_task(void *argument, int64_t index) {
    const quantize_job *job = argument;
    value_source source = {read_activated, job};
    int64_t end = min_i64((index + 1) * job->task_rows, job->to->rows);
    for (int64_t row = index * job->task_rows; row < end; row += job->to->encoding.group_rows)
        if (job->to->encoding.format == NIB_Q8_1)
            quantize_q8_1_row(job, row);
        else
            quantize_rows(&source, job->to, job->desc->rounding, row);
}

void cpu_quantize(const nib_quantizer_desc *desc, const nib_options *threads, const nib_matrix *x,
                  const nib_matrix *to) {
    double work_per_element = to->encoding.format == NIB_Q8_1 && !desc->activation ? 1 : 16;
    quantize_job job = {desc, x, to, max_i64(to->encoding.group_rows, 4),
                        cpu_kernels_of(threads ? threads->cpu_level : NIB_CPU_LEVEL_AUTO)};
    matrix_clear_padding(to);
    if (desc->rotation) {
        cpu_write_image(&(cpu_image){desc, *to}, threads, x);
        return;
    }
    cpu_parallel(threads, quantize_task, &job, ceil_div(to->rows, job.task_rows),
                 work_per_element * (double)(to->rows * to->cols));
}
