/* The norm and Sinkhorn kernels. backend/backend.h says what each call does. */
#ifndef NIB_CUDA_NORM_H
#define NIB_CUDA_NORM_H

#include "cuda/input.h"
#include "plan/norm_tiling.h"

kernel_spec sinkhorn_spec(const nib_sinkhorn_desc *desc);

nib_status cuda_norm_create(const norm_problem *problem, const void *quantizer, void **norm);
void cuda_norm_plan(const void *norm, const norm_job *job, nib_norm_plan *plan);
nib_status cuda_norm_run(const void *norm, const norm_job *job);

nib_status cuda_sinkhorn_create(const nib_sinkhorn_desc *desc, void **sinkhorn);
nib_status cuda_sinkhorn_run(const nib_sinkhorn_desc *desc, const void *sinkhorn,
                             const nib_sinkhorn_args *args);

#endif
