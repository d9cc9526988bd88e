/* Devices and contexts, beyond what gpu.h offers. */
#ifndef NIB_CUDA_DEVICE_H
#define NIB_CUDA_DEVICE_H

#include "nibble.h"

/* The caller's context. A thread with none is given device 0's primary context. */
nib_status context_ensure(void **context);

#endif
