/* Arguments of the norm and Sinkhorn kernels. Valid as C and as CUDA C. */
#ifndef NIB_KERNEL_NORM_ARGS_H
#define NIB_KERNEL_NORM_ARGS_H

#include "input/args.h"

/* nib_mixing's and nib_gate's values; the host asserts that they agree. */
#define MIX_NONE 0
#define MIX_ADD 1
#define MIX_POST 2
#define MIX_POST_COMBINED 3
#define MIX_PRE 4
#define MIX_PRE_ELEMENTWISE 5
#define GATE_GIVEN 0
#define GATE_SIGMOID 1
#define GATE_SILU 2

/* As nib_view. The grid's y is the bank, and its z the sample. */
typedef struct norm_view {
    unsigned char *data;
    long long sample_stride, bank_stride, token_stride, stream_stride, column_stride;
} norm_view;

/* Element i is values[i % count]. `inverse` is 2^64 / count, rounded up and wrapped. */
typedef struct repeating_array {
    const float *values; /* optional */
    unsigned long long inverse;
    unsigned count;
} repeating_array;

typedef struct norm_affine {
    float scale, bias;
} norm_affine;

/* Ordered by first use. */
typedef struct norm_args {
    norm_view residual, x, gates;
    const unsigned char *weight;
    unsigned char *scratch; /* of every block, if shared memory is too small */
    repeating_array gate_scales, gate_biases;
    norm_affine gate_in, gate_out, scale;
    float epsilon;
    int normalises; /* there is an output beyond `mixed` */
    norm_view combination, mixed;
    input_args image; /* its `to` is NULL for none */
    norm_view f32, bf16, f16;
    norm_view unquantized; /* F32, for a quantiser that runs afterwards */
} norm_args;

enum { SINKHORN_THREADS = 128 };

typedef struct sinkhorn_args {
    const unsigned char *logits;
    long long logits_stride;
    const float *scale, *bias; /* optional */
    float *combination;
    int tokens, iterations;
    float epsilon;
} sinkhorn_args;

#endif
