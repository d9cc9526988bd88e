/* Norms, and the images that they share with the quantiser. backend/backend.h says what the calls
 * do.
 */
#ifndef NIB_CPU_NORM_H
#define NIB_CPU_NORM_H

#include "cpu/cpu.h"
#include "format/mmq.h"

typedef struct cpu_quantizer {
    nib_quantizer_desc desc;
    const cpu_op *consumer;
} cpu_quantizer;

static inline const nib_options *quantizer_threads(const cpu_quantizer *quantizer) {
    return quantizer && quantizer->consumer ? &quantizer->consumer->options : NULL;
}

nib_matrix cpu_prepared_matrix(const cpu_op *op, int64_t m, const void *prepared);

/* Where a quantiser writes: to `mmq` if it has one, and otherwise to `matrix`. */
typedef struct cpu_image {
    const nib_quantizer_desc *desc;
    nib_matrix matrix;
    mmq_image mmq;
} cpu_image;

/* The levels have a kernel for it. */
static inline bool is_plain_q8_1(const cpu_image *image) {
    return image->matrix.encoding.format == NIB_Q8_1 && !image->desc->rotation;
}

/* Writes what belongs to no row. Of job->x, it reads only the shape and the tensor scale. */
cpu_image cpu_start_image(const cpu_quantizer *quantizer, const image_job *job);

/* Rotates and quantises one row, and any that share its block scales. */
void cpu_write_image_row(const cpu_image *image, const value_source *source, int64_t row);

nib_status cpu_quantize(const void *quantizer, const image_job *job);

nib_status cpu_norm_create(const norm_problem *problem, const void *quantizer, void **norm);
void cpu_norm_plan(const void *norm, const norm_job *job, nib_norm_plan *plan);
nib_status cpu_norm_run(const void *norm, const norm_job *job);

nib_status cpu_sinkhorn_run(const nib_sinkhorn_desc *desc, const void *sinkhorn,
                            const nib_sinkhorn_args *args);

#endif
