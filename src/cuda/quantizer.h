/* What a quantiser holds, which a norm shares. */
#ifndef NIB_CUDA_QUANTIZER_H
#define NIB_CUDA_QUANTIZER_H

#include "cuda/op.h"

typedef struct cuda_quantizer {
    gpu device;
    const cuda_op *consumer;
    /* To the standard form or an MMQ image, and then to the form of each of the consumer's
     * variants. */
    input_config configs[1 + MAX_VARIANTS];
    const kernel *kernels[1 + MAX_VARIANTS];
} cuda_quantizer;

static inline int quantizer_config_count(const cuda_quantizer *q) {
    return 1 + (q->consumer ? q->consumer->schedule.variant_count : 0);
}

/* The one that writes for the consumer's run of `m` rows, or the only one. */
static inline int quantizer_config_for(const cuda_quantizer *q, int64_t m) {
    return q->consumer ? 1 + q->consumer->schedule.variant_of[op_bucket(q->consumer, m, m)] : 0;
}

nib_status cuda_quantizer_create(const nib_quantizer_desc *desc, const void *consumer,
                                 void **quantizer);
nib_status cuda_quantizer_run(const void *quantizer, const image_job *job);

#endif
