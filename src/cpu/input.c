/* Activation functions, and quantisation after them. */
#include "cpu/norm.h"
#include "format/codec.h"

/* x * curve(at), by PyTorch's formulas and the C library's functions. Where the vector forms in
 * simd/activation.h keep their precision in a tail, these lose it just as PyTorch does. */
static float pytorch_times_curve(curve_kind curve, float x, float at) {
    switch (curve) {
    case CURVE_ONE:
        break;
    case CURVE_SIGMOID:
        return x / (1 + expf(-at));
    case CURVE_NORMAL:
        return 0.5F * x * (1 + erff(at * 0.70710678F));
    case CURVE_NORMAL_TANH:
        return 0.5F * x * (1 + tanhf(0.79788456F * (at + 0.044715F * (at * at * at))));
    case CURVE_RELU:
        return at < 0 ? 0 : x * at;
    }
    return x;
}

/* The result of each of PyTorch's operations is rounded to `type`. With an alpha of 1, x times its
 * curve is one operation, such as silu. */
static float activate_precisely(const activation_params *activation, float x, float up,
                                nib_format type) {
    const activation_info *row = &ACTIVATIONS[activation->kind];
    float limit = float_round(activation->limit, type);
    x = x > limit ? limit : x;
    up = up > limit ? limit : up < -limit ? -limit : up;
    if (activation->alpha == 1) {
        x = pytorch_times_curve(row->curve, x, x);
    } else {
        float at = float_round(activation->alpha * x, type);
        x *= float_round(pytorch_times_curve(row->curve, 1, at), type);
    }
    if (row->up_offset != 0)
        up = float_round(up + row->up_offset, type);
    return float_round(row->gated ? float_round(x, type) * up : x, type);
}

typedef struct quantize_job {
    const cpu_image *image;
    const nib_matrix *x;
    int64_t task_rows;
    const cpu_kernels *kernels;
} quantize_job;

/* `col` counts columns of the activation's result. */
static void read_activated(void *context, int64_t row, int64_t col, int count, float *values) {
    const quantize_job *job = context;
    const nib_quantizer_desc *desc = job->image->desc;
    const nib_matrix *x = job->x;
    const void *data = matrix_row(x, row);
    nib_format type = x->encoding.format;
    if (!desc->activation) {
        for (int i = 0; i < count; i++)
            values[i] = float_load(data, col + i, type);
        return;
    }
    activation_params activation = ACTIVATION_OF(desc);
    for (int done = 0; done < count; done += BLOCK) {
        int length = (int)min_i64(BLOCK, count - done);
        float halves[2][BLOCK] = {{0}};
        for (int half = 0; half < (desc->halves ? 2 : 1); half++)
            for (int i = 0; i < length; i++)
                halves[half][i] = float_load(
                    data, half_index(desc->halves, x->cols / 2, col + done + i, half), type);
        if (desc->precise)
            for (int i = 0; i < length; i++)
                halves[0][i] = activate_precisely(&activation, halves[0][i], halves[1][i], type);
        else
            job->kernels->activate(&activation, halves[0], halves[1], length);
        memcpy(values + done, halves[0], length * sizeof *values);
    }
}

static void quantize_q8_1_row(quantize_job *job, int64_t row) {
    uint8_t *to = matrix_row(&job->image->matrix, row);
    int64_t blocks = job->image->matrix.cols / BLOCK;
    if (!job->image->desc->activation) {
        job->kernels->quantize_q8_1(matrix_row(job->x, row), job->x->encoding.format, blocks, to);
        return;
    }
    for (int64_t block = 0; block < blocks; block++) {
        float values[BLOCK];
        read_activated(job, row, block * BLOCK, BLOCK, values);
        job->kernels->quantize_q8_1(values, NIB_F32, 1, to + block * Q8_1_BYTES);
    }
}

/* An MMQ image has no matrix. */
static int64_t rows_of_a_scale(const cpu_image *image) {
    return max_i64(image->matrix.encoding.group_rows, 1);
}

static void quantize_task(void *argument, int64_t index) {
    quantize_job *job = argument;
    int64_t end = min_i64((index + 1) * job->task_rows, job->x->rows);
    for (int64_t row = index * job->task_rows; row < end; row += rows_of_a_scale(job->image))
        if (is_plain_q8_1(job->image))
            quantize_q8_1_row(job, row);
        else
            cpu_write_image_row(job->image, &(value_source){read_activated, job}, row);
}

nib_status cpu_quantize(const void *quantizer, const image_job *job) {
    const nib_options *threads = quantizer_threads(quantizer);
    const nib_matrix *x = job->x;
    cpu_image image = cpu_start_image(quantizer, job);
    double work_per_element = is_plain_q8_1(&image) && !image.desc->activation ? 1 : 16;
    quantize_job rows = {&image, x, max_i64(rows_of_a_scale(&image), 4),
                         cpu_level_of(threads)->kernels};
    cpu_parallel(threads, quantize_task, &rows, ceil_div(x->rows, rows.task_rows),
                 work_per_element * (double)(x->rows * x->cols));
    return NIB_OK;
}
