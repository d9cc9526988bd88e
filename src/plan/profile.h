/* One row for each GPU target: what it can do, how it is compiled for, and its reference model. */
#ifndef NIB_PLAN_PROFILE_H
#define NIB_PLAN_PROFILE_H

#include "nibble.h"

enum {
    HAS_DP4A = 1 << 0,
    HAS_F16_MMA = 1 << 1,
    HAS_BF16_MMA = 1 << 2,
    HAS_CP_ASYNC = 1 << 3,
    HAS_DEPENDENT_LAUNCH = 1 << 4,
    HAS_BULK_PREFETCH = 1 << 5,
    HAS_CLUSTERS = 1 << 6, /* of up to 16 blocks, with distributed shared memory */
    HAS_WGMMA = 1 << 7,
    HAS_TENSOR_MEMORY = 1 << 8,
    HAS_SCALED_MMA = 1 << 9, /* mma.sync with block scales */
    /* Its own kernels have never run on it, so each is checked before its first use. */
    HAS_UNPROVEN_KERNELS = 1 << 10,
};

typedef struct profile {
    nib_target target; /* which is also the first compute capability that it serves */
    int last_capability;
    const char *name, *architecture; /* the latter for NVRTC */
    int least_nvrtc, most_nvrtc;     /* as 1000 * major + 10 * minor; 0 for no most */
    unsigned has;
    int lanes, flops_per_clock; /* of a multiprocessor: for integers, and dense 16-bit */
    int smem_reserved;          /* bytes that the system takes for each block */

    /* A real device replaces these with its own. */
    int multiprocessors;
    int smem_per_block, smem_per_sm; /* bytes, with the opt-in */
    double bytes_per_second, flops;  /* nominal; the latter dense 16-bit */
} profile;

/* Each is NULL if there is none. A compute capability is 10 * major + minor. */
const profile *profile_at(int index);
const profile *profile_of(nib_target target);
const profile *profile_serving(int capability);

/* Whether it has any of those. */
static inline bool target_has(nib_target target, unsigned capabilities) {
    return profile_of(target)->has & capabilities;
}

#endif
