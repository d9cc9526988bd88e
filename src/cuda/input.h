/* The input processor's arguments and launch. */
#ifndef NIB_CUDA_INPUT_H
#define NIB_CUDA_INPUT_H

#include "cuda/gpu.h"
#include "input/args.h"
#include "plan/input.h"

typedef struct input_job {
    const nib_matrix *x;
    const nib_matrix *to; /* standard form, or */
    void *prepared;       /* the prepared form or the MMQ image, of x->rows rows */
    const int32_t *column_order;
    bool pdl;
    void *stream;
    int64_t banks; /* of an MMQ image */
    weight_prefetch prefetch;
} input_job;

/* All but the division of the work. */
input_args input_args_of(const input_config *config, const input_job *job);

nib_status input_launch(const gpu *device, const kernel *kernel, const input_config *config,
                        const input_job *job);

#endif
