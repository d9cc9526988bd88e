/* Quantising after a Hadamard rotation, or into an MMQ image. */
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

/* The latest run of columns to be rotated. */
typedef struct rotated_run {
    int64_t row, first;
    float values[MAX_ROTATION];
} rotated_run;

typedef struct rotation {
    const value_source *source;
    int size;
    rotated_run *run;
} rotation;

static void read_rotated(const void *context, int64_t row, int64_t col, int count, float *values) {
    const rotation *r = context;
    rotated_run *run = r->run;
    for (int i = 0; i < count; i++) {
        int64_t first = (col + i) & -(int64_t)r->size;
        if (row != run->row || first != run->first) {
            r->source->read(r->source->context, row, first, r->size, run->values);
            rotate(run->values, r->size);
            run->row = row;
            run->first = first;
        }
        values[i] = run->values[col + i - first];
    }
}

void cpu_write_image_row(const cpu_image *image, const value_source *source, int64_t row) {
    const nib_quantizer_desc *desc = image->desc;
    rotated_run run = {.row = -1};
    rotation r = {source, desc->rotation, &run};
    value_source rotated = {read_rotated, &r};
    if (desc->rotation)
        source = &rotated;
    if (desc->mmq)
        mmq_quantize_row(source, &image->mmq, row);
    else
        quantize_rows(source, &image->matrix, desc, row);
}

typedef struct image_job {
    const cpu_image *image;
    const nib_matrix *x;
    const cpu_kernels *kernels;
} image_job;

static void read_x(const void *context, int64_t row, int64_t col, int count, float *values) {
    const image_job *job = context;
    cpu_read_activated(job->kernels, job->image->desc, job->x, row, col, count, values);
}

static void image_task(void *argument, int64_t index) {
    const image_job *job = argument;
    cpu_write_image_row(job->image, &(value_source){read_x, job},
                        index * job->image->desc->to.group_rows);
}

void cpu_write_image(const cpu_image *image, const nib_options *threads, const nib_matrix *x) {
    const double work_per_element = 24;
    cpu_parallel(threads, image_task, &(image_job){image, x, cpu_level_of(threads)->kernels},
                 ceil_div(x->rows, image->desc->to.group_rows),
                 work_per_element * (double)(x->rows * x->cols));
}

nib_status cpu_quantize_mmq(const void *quantizer, const nib_matrix *x, int64_t banks, void *image,
                            void *stream) {
    (void)stream;
    const nib_quantizer_desc *desc = &((const cpu_quantizer *)quantizer)->desc;
    mmq_image mmq = {desc->mmq, image, x->rows / banks, desc->halves ? x->cols / 2 : x->cols};
    cpu_write_image(&(cpu_image){desc, .mmq = mmq}, NULL, x);
    return NIB_OK;
}
