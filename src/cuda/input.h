/* The input processor: activation, quantisation and conversion to the prepared form. */
#ifndef NIB_CUDA_INPUT_H
#define NIB_CUDA_INPUT_H

#include "cuda/gpu.h"
#include "input/args.h"
#include "plan/prepared.h"

/* All that selects a kernel. The float type, shape, strides and scale layout are run-time. */
typedef struct input_config {
    nib_target target;
    nib_encoding acts;
    bool from_float;  /* from BF16, F16 or F32; else from `acts` in standard form */
    bool to_prepared; /* to `form`; else to `acts` in standard form */
    bool precise;     /* as in nib_quantizer_desc */
    prepared_form form;
    nib_rounding rounding; /* the rest apply only from floats */
    nib_activation activation;
    nib_halves halves;
    int rotation;
    nib_mmq mmq; /* to that image, with `to_prepared` false */
} input_config;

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

void input_kernel_spec(const input_config *config, kernel_spec *spec);

/* Whether what is written of a chunk may depend on the whole of its row. */
bool input_may_survey(const input_config *config);
bool input_has_column_order(const input_config *config);

/* All but the division of the work. */
input_args input_args_of(const input_config *config, const input_job *job);

nib_status input_launch(const gpu *device, const kernel *kernel, const input_config *config,
                        const input_job *job);

#endif
