/* Where a quantiser writes, and the Hadamard rotation on the way there. */
#include "cpu/norm.h"

#include <math.h>

enum { MAX_ROTATION = 128 };

/* The order of the butterflies, and each rounding, are the GPU's too. */
static void rotate(float *values, int size) {
    for (int step = 1; step < size; step *= 2)
        for (int first = 0; first < size; first += 2 * step)
            for (int i = first; i < first + step; i++) {
                float a = values[i], b = values[i + step];
                values[i] = a + b;
                values[i + step] = a - b;
            }
    float factor = (float)(1 / sqrt(size));
    for (int i = 0; i < size; i++)
        values[i] *= factor;
}

typedef struct rotation {
    const value_source *source;
    int size;
    int64_t row, first; /* of the latest run of columns to be rotated */
    float run[MAX_ROTATION];
} rotation;

static void read_rotated(void *context, int64_t row, int64_t col, int count, float *values) {
    rotation *r = context;
    for (int i = 0; i < count; i++) {
        int64_t first = (col + i) & -(int64_t)r->size;
        if (row != r->row || first != r->first) {
            r->source->read(r->source->context, row, first, r->size, r->run);
            rotate(r->run, r->size);
            r->row = row;
            r->first = first;
        }
        values[i] = r->run[col + i - first];
    }
}

cpu_image cpu_start_image(const cpu_quantizer *quantizer, const image_job *job) {
    const nib_quantizer_desc *desc = &quantizer->desc;
    const nib_matrix *x = job->x;
    if (desc->mmq) {
        int64_t cols = desc->halves ? x->cols / 2 : x->cols;
        return (cpu_image){desc, .mmq = {desc->mmq, job->image, x->rows / job->banks, cols}};
    }
    if (job->to) {
        matrix_clear_padding(job->to);
        return (cpu_image){desc, *job->to};
    }
    nib_matrix prepared = cpu_prepared_matrix(quantizer->consumer, job->m, job->image);
    prepared.tensor_scales = x->tensor_scales;
    for (int64_t row = 0; row < x->rows && x->tensor_scales; row++)
        prepared.row_scales[row] = *x->tensor_scales;
    return (cpu_image){desc, prepared};
}

void cpu_write_image_row(const cpu_image *image, const value_source *source, int64_t row) {
    const nib_quantizer_desc *desc = image->desc;
    rotation r = {source, desc->rotation, .row = -1};
    value_source rotated = {read_rotated, &r};
    if (desc->rotation)
        source = &rotated;
    if (desc->mmq)
        mmq_quantize_row(source, &image->mmq, row);
    else
        quantize_rows(source, &image->matrix, desc, row);
}
