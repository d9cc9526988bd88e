/* The input processor: activation, quantisation and conversion to the prepared form. */
#ifndef NIB_CUDA_INPUT_H
#define NIB_CUDA_INPUT_H

#include "cuda/runtime.h"
#include "plan/prepared.h"

/* All that selects a kernel. The float type, shape, strides and scale layout are run-time. */
typedef struct input_config {
    nib_target target;
    nib_encoding acts;
    bool from_float;  /* from BF16, F16 or F32; else from `acts` in standard form */
    bool to_prepared; /* to `form`; else to `acts` in standard form */
    prepared_form form;
    nib_rounding rounding; /* the rest apply only from floats */
    nib_activation activation;
    nib_halves halves;
    bool precise;
} input_config;

typedef struct input_job {
    const nib_matrix *x;
    const nib_matrix *to; /* standard form, or */
    void *prepared;       /* laid out for x->rows rows */
    const int32_t *column_order;
    bool pdl;
    void *stream;
} input_job;

void input_kernel_spec(const input_config *config, kernel_spec *spec);
nib_status input_launch(const gpu *device, const kernel *kernel, const input_config *config,
                        const input_job *job);

#endif
