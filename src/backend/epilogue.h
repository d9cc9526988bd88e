/* From the public structs to the epilogue's parameters, which back ends pass on whole. */
#ifndef NIB_BACKEND_EPILOGUE_H
#define NIB_BACKEND_EPILOGUE_H

#include "nibble.h"
#include "tables/epilogue.h"

#include <math.h>

static inline activation_params activation_params_of(nib_activation kind, float alpha,
                                                     float limit) {
    const activation_info *row = &ACTIVATIONS[kind];
    limit = limit != 0 ? limit : row->limit;
    return (activation_params){(int)kind, alpha != 0 ? alpha : row->alpha,
                               limit != 0 ? limit : INFINITY};
}

/* Of a nib_options or a nib_quantizer_desc. */
#define ACTIVATION_OF(owner)                                                                       \
    activation_params_of((owner)->activation, (owner)->activation_alpha, (owner)->activation_limit)

static inline epilogue_params epilogue_of(const nib_options *options, const nib_run_args *args) {
    return (epilogue_params){
        .y = args->y,
        .y_stride = args->y_stride,
        .bias = args->bias,
        .row_weights = args->row_weights,
        .bias_type = (int)args->bias_type,
        .activation = ACTIVATION_OF(options),
        .residual = args->residual,
        .residual_stride = args->residual_stride,
    };
}

#endif
