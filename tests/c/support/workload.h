/* What an engine does with the library, on a small mixture of experts whose results are known.
 * A failure leaves what was made for workload_destroy. Results are checked only on the CPU. */
#ifndef NIB_TEST_WORKLOAD_H
#define NIB_TEST_WORKLOAD_H

#include "nibble.h"

typedef struct workload {
    nib_target target;
    nib_format acts;
    int64_t tokens;
    bool quantizes, normalises; /* also through a quantiser, and then through a norm */

    void *memory[2];
    nib_weights *gate_up, *down;
    nib_op *op; /* of `down`, with indexed rows */
    nib_moe *moe;
    nib_quantizer *quantizer;
    nib_norm *norm;
    nib_sinkhorn *sinkhorn;
} workload;

/* A case for each kind of back end and main loop; false after the last. */
bool workload_case(int index, workload *w);

nib_status workload_pack(workload *w);
nib_status workload_prepare(workload *w);
nib_status workload_write_bundle(const workload *w, const char *folder);

/* A wrong result, or a run that allocates, is NIB_ERROR_ARGUMENT. */
nib_status workload_run(const workload *w);

void workload_unprepare(workload *w);
void workload_destroy(workload *w);

#endif
