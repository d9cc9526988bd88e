/* What the API layer asks of a back end.
 *
 * Arguments arrive checked and complete: full-size structs with every default filled in (strides,
 * experts, top_k, expected_m, slices, out_type, bias_type, group_rows, scale_type, and `group` for
 * formats that fix it). Calls with no rows or columns to write never arrive.
 * Each handle that a back end makes is released with free().
 */
#ifndef NIB_BACKEND_H
#define NIB_BACKEND_H

#include "format/matrix.h"
#include "plan/norm_problem.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_TOP_K = 32 };

/* A mixture-of-experts layer's two operations. down has the contiguous layout. */
enum { GATE_UP, DOWN, MOE_PARTS };

typedef struct moe_part {
    const nib_weights_desc *desc;
    const nib_options *options;
    const void *op; /* the back end's */
} moe_part;

typedef struct moe_layer {
    const struct backend *backend;
    nib_moe_desc desc;
    nib_options options; /* the caller's, with max_m in tokens */
    moe_part parts[MOE_PARTS];
    void *steps; /* the back end's, or NULL; released with free() */
} moe_layer;

typedef struct pack_job {
    nib_matrix source;
    int32_t expert;
    void *slice;
    int32_t range; /* that the source needs, once it has been surveyed */
    const nib_threads *threads;
} pack_job;

/* A quantiser writes `x` to `to`, in standard form, or else to `image`: the prepared form for its
 * consumer's run of `m` rows, or its MMQ image of `banks`. */
typedef struct image_job {
    const nib_matrix *x, *to;
    void *image;
    int64_t m, banks;
    void *stream;
} image_job;

typedef struct backend {
    nib_status (*alloc)(size_t bytes, void **memory);
    void (*free)(void *memory);
    nib_status (*copy)(void *to, const void *from, size_t bytes);
    nib_status (*time)(nib_timed_work work, void *context, int32_t calls, double *microseconds);

    /* One expert's share of the packed memory: a multiple of 16. */
    size_t (*slice_bytes)(const nib_weights_desc *desc);
    /* Optional. Sees the packed memory before anything is written to it. */
    void (*adopt_weights)(void *memory, size_t bytes);
    /* Checks each source's values and sets its range, but writes no slice. */
    nib_status (*survey)(const nib_weights_desc *desc, pack_job *jobs, int32_t count, void *stream);
    nib_status (*pack)(const nib_weights_desc *desc, const pack_job *jobs, int32_t count,
                       void *stream);
    nib_status (*unpack)(const nib_weights_desc *desc, const void *slice, const nib_matrix *to,
                         void *stream);

    /* Best first; fails if there is none. `count` may exceed `capacity`. */
    nib_status (*plan_list)(const nib_weights_desc *desc, const nib_options *options, int64_t m,
                            nib_plan *plans, int32_t capacity, int32_t *count);
    /* Both are NULL for a back end with no choice of plans and nothing to compile. */
    nib_status (*plan_record)(const nib_weights_desc *desc, const nib_options *options, int64_t m,
                              const nib_plan *plan);
    nib_status (*compile)(const nib_weights_desc *desc, const nib_options *options, int64_t m,
                          const char *folder, int32_t *files);

    /* options->range covers the packed weights. `limit` receives the widest that `op` holds. */
    nib_status (*prepare)(const nib_weights_desc *desc, const nib_options *options,
                          const void *packed, void **op, int32_t *limit);
    void (*op_plan)(const void *op, int64_t m, int64_t expected_m, nib_plan *plan);
    size_t (*workspace_size)(const void *op, int64_t m);
    size_t (*prepared_size)(const void *op, int64_t m);
    nib_status (*run)(const void *op, const nib_run_args *args);

    /* `consumer` is this back end's `op`, or NULL. It outlives the quantiser. */
    nib_status (*quantizer_create)(const nib_quantizer_desc *desc, const void *consumer,
                                   void **quantizer);
    nib_status (*quantize)(const void *quantizer, const image_job *job);

    /* `quantizer` is this back end's, or NULL. It and `problem` outlive the norm. */
    nib_status (*norm_create)(const norm_problem *problem, const void *quantizer, void **norm);
    void (*norm_plan)(const void *norm, const norm_job *job, nib_norm_plan *plan);
    nib_status (*norm_run)(const void *norm, const norm_job *job);
    /* Optional. */
    nib_status (*sinkhorn_create)(const nib_sinkhorn_desc *desc, void **sinkhorn);
    nib_status (*sinkhorn_run)(const nib_sinkhorn_desc *desc, const void *sinkhorn,
                               const nib_sinkhorn_args *args);

    nib_layout moe_gate_up_layout; /* contiguous, if the back end gathers rows for it */
    /* Optional. Sets layer->steps. */
    nib_status (*moe_prepare)(moe_layer *layer);
    /* The kernels of those steps. NULL where `compile` is. */
    nib_status (*moe_compile)(const moe_layer *layer, const char *folder);
    /* Optional. Gives down's plan, if a step takes its place. */
    bool (*moe_plan)(const moe_layer *layer, int64_t slots, int64_t expected_m, nib_plan *down);
    nib_status (*moe_run)(const moe_layer *layer, const nib_moe_args *args);
} backend;

/* A handle that holds a copy of `made`. */
static inline nib_status make_handle(const void *made, size_t bytes, void **handle) {
    *handle = malloc(bytes);
    CHECK_ALLOCATED(*handle);
    memcpy(*handle, made, bytes);
    return NIB_OK;
}

extern const backend cpu_backend;
extern const backend cuda_backend;

nib_status cuda_device_count(int32_t *count);
nib_status cuda_device_get(int32_t index, nib_device *device);
nib_status cuda_compiler_version(int32_t *version);
nib_status cuda_norm_compile(const norm_problem *norm, const nib_weights_desc *consumer,
                             const nib_options *options, const char *folder);

#define NOTHING_TO_COMPILE "target cpu has no kernels to compile; a bundle needs a GPU target"

#endif
