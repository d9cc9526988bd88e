/* The Sinkhorn step of a hyper-connection. */
#include "api/handles.h"

#include <stdlib.h>

enum { MAX_ITERATIONS = 1000 };

struct nib_sinkhorn {
    nib_sinkhorn_desc desc;
    void *impl;
};

nib_status nib_sinkhorn_create(const nib_sinkhorn_desc *desc, nib_sinkhorn **sinkhorn) {
    DEFAULT_FLOAT_MODE();
    REQUIRE(sinkhorn);
    *sinkhorn = NULL;
    nib_sinkhorn made = {0};
    NIB_TRY(struct_read("desc", desc, SIZE_THROUGH(nib_sinkhorn_desc, pdl), &made.desc,
                        sizeof made.desc));
    NIB_TRY(check_enum("desc->", "target", NAME_TARGET, made.desc.target));
    NIB_TRY(check_integer("desc->", "streams", made.desc.streams, 1, NIB_MAX_MIXED_STREAMS));
    NIB_TRY(check_integer("desc->", "iterations", made.desc.iterations, 1, MAX_ITERATIONS));
    NIB_TRY(check_epsilon(made.desc.epsilon));
    if (backend_of(made.desc.target)->sinkhorn_create)
        NIB_TRY(QUIETLY(backend_of(made.desc.target)->sinkhorn_create(&made.desc, &made.impl)));
    *sinkhorn = malloc(sizeof made);
    if (!*sinkhorn) {
        free(made.impl);
        return OUT_OF_MEMORY();
    }
    **sinkhorn = made;
    return NIB_OK;
}

void nib_sinkhorn_destroy(nib_sinkhorn *sinkhorn) {
    if (sinkhorn)
        free(sinkhorn->impl);
    free(sinkhorn);
}

nib_status nib_sinkhorn_run(const nib_sinkhorn *sinkhorn, const nib_sinkhorn_args *args) {
    DEFAULT_FLOAT_MODE();
    const char *owner = "args->";
    REQUIRE(sinkhorn);
    nib_sinkhorn_args run;
    NIB_TRY(struct_read("args", args, SIZE_THROUGH(nib_sinkhorn_args, stream), &run, sizeof run));
    NIB_TRY(check_integer(owner, "tokens", run.tokens, 0, MAX_EXTENT));
    if (!run.tokens)
        return NIB_OK;
    const nib_sinkhorn_desc *desc = &sinkhorn->desc;
    NIB_TRY(check_given(owner, "logits", run.logits));
    NIB_TRY(check_given(owner, "combination", run.combination));
    NIB_TRY(check_aligned(owner, "logits", run.logits, sizeof(float)));
    NIB_TRY(check_aligned(owner, "scale", run.scale, sizeof(float)));
    NIB_TRY(check_aligned(owner, "bias", run.bias, sizeof(float)));
    NIB_TRY(check_aligned(owner, "combination", run.combination, sizeof(float)));
    int64_t bytes = (int64_t)sizeof(float) * desc->streams * desc->streams;
    NIB_TRY(complete_stride(owner, "logits_stride", run.tokens, bytes, &run.logits_stride));
    NIB_TRY(check_multiple(owner, "logits_stride", run.logits_stride, sizeof(float)));
    memory_use use;
    use.count = 0;
    use_bytes(&use, RESULT, "args->combination", run.combination, run.tokens * bytes);
    use_rows(&use, READ_IN_PLACE, "args->logits", run.logits, bytes, run.logits_stride, run.tokens);
    use_bytes(&use, READ, "args->scale", run.scale, sizeof(float));
    use_bytes(&use, READ, "args->bias", run.bias, bytes);
    NIB_TRY(check_overlaps(&use));
    return backend_of(desc->target)->sinkhorn_run(desc, sinkhorn->impl, &run);
}
