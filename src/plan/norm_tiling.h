/* How a norm's work is divided among blocks and threads. */
#ifndef NIB_PLAN_NORM_TILING_H
#define NIB_PLAN_NORM_TILING_H

#include "plan/input.h"
#include "plan/norm_problem.h"
#include "plan/profile.h"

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
norm_tiling norm_tiling_of(const nib_norm_desc *desc, const input_config *image,
                           const profile *device, norm_variant variant);
void norm_kernel_spec(const norm_problem *problem, const input_config *image,
                      const norm_tiling *tiling, kernel_spec *spec);

#endif
