/* A driver and an NVRTC that compile and run nothing, for testing the host code around them. They
 * answer every dlopen. Device memory is host memory, and most calls can fail; see faults.h. */
#ifndef NIB_TEST_FAKE_CUDA_H
#define NIB_TEST_FAKE_CUDA_H

#include "nibble.h"

/* Every thread gets a new context, with no kernels, on this target's reference GPU, or on one with
 * that compute capability. NVRTC is 12.9. The disk cache is turned off, so that no fake kernel
 * reaches it. */
void fake_cuda_start(nib_target target);

/* Until the next start. A device's index is its target's number. */
void fake_cuda_install_nvrtc(int twelve, int thirteen); /* their versions, or 0 for none */
void fake_cuda_name_geforce(bool geforce);
void fake_cuda_move_memory(nib_target target);

/* What this process last compiled for, such as "sm_90a". */
const char *fake_cuda_architecture(void);

/* Device allocations and NVRTC programs that have not been given back. */
int fake_cuda_resources(void);

/* How often the host has waited for a stream or a context. */
int fake_cuda_waits(void);

#endif
