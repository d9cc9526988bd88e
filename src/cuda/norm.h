/* The norm and Sinkhorn kernels. backend/backend.h says what each call does. */
#ifndef NIB_CUDA_NORM_H
#define NIB_CUDA_NORM_H

#include "backend/norm.h"
#include "cuda/input.h"

typedef enum norm_variant {
    NORM_FEW,     /* the smallest spans, to spread a few tokens over the GPU */
    NORM_MANY,    /* spans that read R and x only once */
    NORM_STRIDED, /* any strides, and no image */
    NORM_VARIANTS,
} norm_variant;

/* kernels/input/span.cuh explains these. */
typedef struct norm_tiling {
    int span, piece, sum_lanes, dests, ahead, threads, blocks_per_sm, segment;
    int64_t scratch_bytes;
    bool aligned, in_shared;
} norm_tiling;

/* `image` may be NULL. The segment is 0 if this kernel cannot write the image. */
norm_tiling norm_tiling_of(const nib_norm_desc *desc, const input_config *image, const gpu *device,
                           norm_variant variant);
void norm_kernel_spec(const norm_problem *problem, const input_config *image,
                      const norm_tiling *tiling, kernel_spec *spec);
kernel_spec sinkhorn_spec(const nib_sinkhorn_desc *desc);

nib_status cuda_norm_create(const norm_problem *problem, const void *quantizer, void **norm);
void cuda_norm_plan(const void *norm, const norm_job *job, nib_norm_plan *plan);
nib_status cuda_norm_run(const void *norm, const norm_job *job);

nib_status cuda_sinkhorn_create(const nib_sinkhorn_desc *desc, void **sinkhorn);
nib_status cuda_sinkhorn_run(const nib_sinkhorn_desc *desc, const void *sinkhorn,
                             const nib_sinkhorn_args *args);

#endif
