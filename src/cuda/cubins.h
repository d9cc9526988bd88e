/* Gathers cubins: from a bundle, from the cache, or by compiling. */
#ifndef NIB_CUDA_CUBINS_H
#define NIB_CUDA_CUBINS_H

#include "cuda/cache.h"

typedef struct cubin_set {
    cubin *items; /* with distinct keys */
    int count;
} cubin_set;

/* Lists each distinct kernel once, with no data yet. The set refers to `specs`. */
nib_status cubins_list(const kernel_spec *specs, int count, cubin_set *set);

/* Gives every item its data. What no file holds is compiled, in parallel, and cached. The items
 * have one target. */
nib_status cubins_fill(cubin_set *set);

void cubins_free(cubin_set *set);

#endif
