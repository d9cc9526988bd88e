/* From a kernel's specification to its cubin. */
#ifndef NIB_CUDA_COMPILER_H
#define NIB_CUDA_COMPILER_H

#include "cuda/gpu.h"

/* A hash of all that decides the cubin except the compiler's version, which a bundle ignores. */
uint64_t kernel_key(const kernel_spec *spec);

/* Refuses a target that this version of NVRTC cannot compile for, saying what to install. */
nib_status compiler_check_target(int version, nib_target target);

#endif
