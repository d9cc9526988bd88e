/* Loading and launching the Sinkhorn kernel. */
#include "cuda/norm.h"

#include "cuda/op.h"
#include "input/norm_args.h"

typedef struct cuda_sinkhorn {
    gpu device;
    const kernel *kernel;
} cuda_sinkhorn;

static int token_lanes(const nib_sinkhorn_desc *desc) {
    int lanes = 1;
    while (lanes < desc->streams)
        lanes *= 2;
    return lanes;
}

kernel_spec sinkhorn_spec(const nib_sinkhorn_desc *desc) {
    kernel_spec spec = {"input/sinkhorn.cu", "nib_sinkhorn", desc->target, ""};
    kernel_define(&spec, "STREAMS", desc->streams);
    kernel_define(&spec, "LANES", token_lanes(desc));
    return spec;
}

nib_status cuda_sinkhorn_create(const nib_sinkhorn_desc *desc, void **sinkhorn) {
    cuda_sinkhorn loaded;
    kernel_spec spec = sinkhorn_spec(desc);
    NIB_TRY(gpu_of_target(desc->target, &loaded.device));
    NIB_TRY(kernels_load(&loaded.device, &spec, 1, &loaded.kernel));
    return make_handle(&loaded, sizeof loaded, sinkhorn);
}

nib_status cuda_sinkhorn_run(const nib_sinkhorn_desc *desc, const void *handle,
                             const nib_sinkhorn_args *args) {
    const cuda_sinkhorn *sinkhorn = handle;
    NIB_TRY(gpu_enter(&sinkhorn->device));
    NIB_TRY(gpu_check_pointer(args->logits, "logits"));
    NIB_TRY(gpu_check_pointer(args->scale, "scale"));
    NIB_TRY(gpu_check_pointer(args->bias, "bias"));
    NIB_TRY(gpu_check_pointer(args->combination, "combination"));
    sinkhorn_args all = {
        .logits = (const unsigned char *)args->logits,
        .logits_stride = args->logits_stride,
        .scale = args->scale,
        .bias = args->bias,
        .combination = args->combination,
        .tokens = (int)args->tokens,
        .iterations = desc->iterations,
        .epsilon = desc->epsilon,
    };
    launch how = {
        .grid = {(unsigned)ceil_div(args->tokens * token_lanes(desc), SINKHORN_THREADS)},
        .threads = SINKHORN_THREADS,
        .pdl = desc->pdl,
        .stream = args->stream,
    };
    return kernel_launch(sinkhorn->kernel, &how, &all);
}
