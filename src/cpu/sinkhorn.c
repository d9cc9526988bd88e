/* The Sinkhorn step of a hyper-connection. */
#include "cpu/norm.h"

#include <math.h>

typedef struct sinkhorn_job {
    const nib_sinkhorn_desc *desc;
    const nib_sinkhorn_args *args;
} sinkhorn_job;

/* Divides each of `streams` lines by epsilon plus its sum. */
static void divide_lines(float *c, int streams, int between, int within, float epsilon) {
    for (int line = 0; line < streams; line++, c += between) {
        float sum = 0;
        for (int i = 0; i < streams; i++)
            sum += c[i * within];
        for (int i = 0; i < streams; i++)
            c[i * within] /= sum + epsilon;
    }
}

static void sinkhorn_task(void *argument, int64_t token) {
    const sinkhorn_job *job = argument;
    const nib_sinkhorn_args *args = job->args;
    int streams = job->desc->streams;
    float epsilon = job->desc->epsilon, *c = args->combination + token * streams * streams;
    const float *logits = (const float *)((const char *)args->logits + token * args->logits_stride);
    for (int first = 0; first < streams * streams; first += streams) {
        float largest = -INFINITY;
        for (int i = first; i < first + streams; i++) {
            c[i] = fmaf(args->scale ? *args->scale : 1, logits[i], args->bias ? args->bias[i] : 0);
            largest = fmaxf(largest, c[i]);
        }
        for (int i = first; i < first + streams; i++)
            c[i] = expf(c[i] - largest);
    }
    divide_lines(c, streams, streams, 1, 0);
    for (int i = 0; i < streams * streams; i++)
        c[i] += epsilon;
    for (int iteration = 0; iteration < job->desc->iterations; iteration++) {
        if (iteration)
            divide_lines(c, streams, streams, 1, epsilon);
        divide_lines(c, streams, 1, streams, epsilon);
    }
}

nib_status cpu_sinkhorn_run(const nib_sinkhorn_desc *desc, const void *sinkhorn,
                            const nib_sinkhorn_args *args) {
    (void)sinkhorn;
    double work_per_token = 12.0 * desc->iterations * desc->streams * desc->streams;
    cpu_parallel(NULL, sinkhorn_task, &(sinkhorn_job){desc, args}, args->tokens,
                 work_per_token * (double)args->tokens);
    return NIB_OK;
}
