/* The stand-alone quantiser: the input processor, to any of its sinks. */
#include "cuda/quantizer.h"

#include "backend/epilogue.h"

nib_status cuda_quantizer_create(const nib_quantizer_desc *desc, const void *consumer,
                                 void **quantizer) {
    cuda_quantizer q = {.consumer = consumer};
    NIB_TRY(gpu_of_target(desc->target, &q.device));
    kernel_spec specs[1 + MAX_VARIANTS];
    int count = quantizer_config_count(&q);
    for (int i = 0; i < count; i++) {
        q.configs[i] = (input_config){
            .target = desc->target,
            .acts = desc->to,
            .from_float = true,
            .to_prepared = i > 0,
            .rounding = desc->rounding,
            .activation = ACTIVATION_OF(desc),
            .halves = desc->halves,
            .precise = desc->precise,
            .rotation = desc->rotation,
            .mmq = desc->mmq,
        };
        if (i > 0)
            q.configs[i].form = prepared_form_of(&q.consumer->problem,
                                                 &q.consumer->schedule.variants[i - 1].tiling);
        input_kernel_spec(&q.configs[i], &specs[i]);
    }
    NIB_TRY(kernels_load(&q.device, specs, count, q.kernels));
    return make_handle(&q, sizeof q, quantizer);
}

nib_status cuda_quantizer_run(const void *quantizer, const image_job *job) {
    const cuda_quantizer *q = quantizer;
    const cuda_op *consumer = job->to ? NULL : q->consumer;
    NIB_TRY(gpu_enter(&q->device));
    NIB_TRY(check_matrix_pointers(job->x, "x"));
    NIB_TRY(job->to ? check_matrix_pointers(job->to, "to")
                    : gpu_check_pointer(job->image, consumer ? "prepared" : "image"));
    input_job input = {job->x, job->to, job->image, .stream = job->stream, .banks = job->banks};
    input.column_order = consumer ? op_column_order(consumer) : NULL;
    input.pdl = consumer && consumer->options.pdl;
    int index = consumer ? quantizer_config_for(q, job->m) : 0;
    return input_launch(&q->device, q->kernels[index], &q->configs[index], &input);
}
