/* The kernels around a mixture-of-experts layer's multiplications. */
#ifndef NIB_CUDA_MOE_H
#define NIB_CUDA_MOE_H

#include "base/backend.h"
#include "cuda/runtime.h"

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

void cuda_prepared_arrays(const void *op, int64_t m, int64_t rows, const void *prepared,
                          row_array arrays[ROW_ARRAYS]);
nib_status cuda_moe_prepare(nib_target target, nib_format out_type, void **steps);
nib_status cuda_moe_compile(nib_target target, nib_format out_type, const char *folder);
nib_status cuda_moe_dispatch(const void *steps, const moe_job *job, moe_extras *also);
nib_status cuda_moe_sum(const void *steps, const moe_job *job);

#endif
