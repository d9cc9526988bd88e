/* The kernels around a mixture-of-experts layer's multiplications. */
#ifndef NIB_CUDA_MOE_H
#define NIB_CUDA_MOE_H

#include "backend/moe.h"
#include "cuda/gpu.h"

typedef enum moe_kernel {
    MOE_CHOOSE,
    MOE_SORT,
    MOE_GATHER,
    MOE_ROUTE_AND_GATHER,
    MOE_GATHER_SCALED, /* these two also move rows' scales */
    MOE_ROUTE_AND_GATHER_SCALED,
    MOE_SUM,
    MOE_KERNELS,
} moe_kernel;

void moe_specs(nib_target target, nib_format out_type, kernel_spec specs[MOE_KERNELS]);

nib_status cuda_moe_prepare(moe_layer *layer);
nib_status cuda_moe_compile(nib_target target, nib_format out_type, const char *folder);
nib_status cuda_moe_run(const moe_layer *layer, const nib_moe_args *args);

#endif
