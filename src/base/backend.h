/* What the API layer asks of a back end.
 *
 * Arguments arrive checked and complete: full-size structs with every default filled in (strides,
 * experts, top_k, expected_m, slices, out_type, bias_type, group_rows, scale_type, and `group` for
 * formats that fix it). Calls with no rows or columns to write never arrive.
 */
#ifndef NIB_BACKEND_H
#define NIB_BACKEND_H

#include "base/norm.h"
#include "format/row_arrays.h"

enum { MAX_TOP_K = 32 };

/* Whether a layer's dispatch step has already done a run's routing, and how long ago. */
typedef enum routing_state {
    ROUTING_TO_DO,
    ROUTING_JUST_DONE,
    ROUTING_DONE_A_RUN_AGO
} routing_state;

/* One run of a mixture-of-experts layer. Slot s is choice s % top_k of token s / top_k. The arrays
 * lie in the workspace, and their rows of elements are padded to a multiple of 16 bytes. */
typedef struct moe_job {
    const nib_moe_desc *desc;
    const nib_options *options;
    const nib_moe_args *args;
    int32_t experts;
    int32_t *chosen_ids; /* [slots], from logits; -1 for no choice */
    float *chosen_weights;
    int32_t *offsets;   /* [experts + 1]: where each expert's rows start */
    int32_t *positions; /* [slots]: each one's row, or -1 if it has no local expert */
    int64_t tokens, slots;
    row_array input[ROW_ARRAYS];    /* the caller's X, in any form */
    row_array gathered[ROW_ARRAYS]; /* gate_up's input, in the same */
    nib_matrix results;             /* down's output, which takes its place */
    const void *ops[2];             /* the back end's, of gate_up and down */
    void *op_workspaces[2];
    int64_t expected_m;
} moe_job;

/* What else a back end chose to do while it dispatched. */
typedef struct moe_extras {
    bool routed;    /* both operations' rows */
    bool quantized; /* X, so that it gathered gate_up's prepared form */
} moe_extras;

/* NULL if they are all 1. */
static inline const float *moe_router_weights(const moe_job *job) {
    return job->args->logits ? job->chosen_weights : job->args->router_weights;
}

typedef struct backend {
    nib_status (*alloc)(size_t bytes, void **memory);
    void (*free)(void *memory);
    nib_status (*copy)(void *to, const void *from, size_t bytes);
    nib_status (*time)(nib_timed_work work, void *context, int32_t calls, double *microseconds);

    /* One expert's share of the packed memory: a multiple of 16. */
    size_t (*slice_bytes)(const nib_weights_desc *desc);
    /* Optional. Sees the packed memory before anything is written to it. */
    void (*adopt_weights)(void *memory, size_t bytes);
    /* Reports `range`, and writes the slice only if that is at most `limit`. */
    nib_status (*pack)(const nib_weights_desc *desc, const nib_matrix *source, void *slice,
                       int32_t limit, void *stream, int32_t *range);
    nib_status (*unpack)(const nib_weights_desc *desc, const void *slice, const nib_matrix *to,
                         void *stream);

    /* Best first; fails if there is none. `count` may exceed `capacity`. */
    nib_status (*plan_list)(const nib_weights_desc *desc, const nib_options *options, int64_t m,
                            nib_plan *plans, int32_t capacity, int32_t *count);
    /* NULL for a back end with no choice of plans. */
    nib_status (*plan_record)(const nib_weights_desc *desc, const nib_options *options, int64_t m,
                              const nib_plan *plan);
    nib_status (*compile)(const nib_weights_desc *desc, const nib_options *options, int64_t m,
                          const char *folder, int32_t *files);

    /* options->range covers the packed weights. `limit` receives the widest that `op` holds. */
    nib_status (*prepare)(const nib_weights_desc *desc, const nib_options *options,
                          const void *packed, void **op, int32_t *limit);
    void (*op_destroy)(void *op);
    void (*op_plan)(const void *op, int64_t m, int64_t expected_m, nib_plan *plan);
    size_t (*workspace_size)(const void *op, int64_t m);
    size_t (*prepared_size)(const void *op, int64_t m);
    nib_status (*run)(const void *op, const nib_run_args *args, routing_state routing);

    /* `consumer` is this back end's `op`, or NULL. It outlives the quantiser. */
    nib_status (*quantizer_create)(const nib_quantizer_desc *desc, const void *consumer,
                                   void **quantizer);
    void (*quantizer_destroy)(void *quantizer);
    nib_status (*quantize)(const void *quantizer, const nib_matrix *x, const nib_matrix *to,
                           void *stream);
    nib_status (*quantize_prepared)(const void *quantizer, const nib_matrix *x, int64_t m,
                                    void *prepared, void *stream);
    nib_status (*quantize_mmq)(const void *quantizer, const nib_matrix *x, int64_t banks,
                               void *image, void *stream);

    /* `quantizer` is this back end's, or NULL. It and `problem` outlive the norm, which is released
     * with free(). So is `sinkhorn`. */
    nib_status (*norm_create)(const norm_problem *problem, const void *quantizer, void **norm);
    void (*norm_plan)(const void *norm, const norm_job *job, nib_norm_plan *plan);
    nib_status (*norm_run)(const void *norm, const norm_job *job);
    nib_status (*sinkhorn_create)(const nib_sinkhorn_desc *desc, void **sinkhorn);
    nib_status (*sinkhorn_run)(const nib_sinkhorn_desc *desc, const void *sinkhorn,
                               const nib_sinkhorn_args *args);

    /* Of the form that a run of `m` rows reads, when it holds `rows`. */
    void (*prepared_arrays)(const void *op, int64_t m, int64_t rows, const void *prepared,
                            row_array arrays[ROW_ARRAYS]);

    /* The steps around a layer's two multiplications. `steps` is released with free(). */
    nib_status (*moe_prepare)(nib_target target, nib_format out_type, void **steps);
    /* NULL for a back end whose `compile` always fails. */
    nib_status (*moe_compile)(nib_target target, nib_format out_type, const char *folder);
    /* Routes the slots, and gathers their rows of X in the order of the experts. `also` starts
     * false. */
    nib_status (*moe_dispatch)(const void *steps, const moe_job *job, moe_extras *also);
    nib_status (*moe_sum)(const void *steps, const moe_job *job);
} backend;

extern const backend cpu_backend;
extern const backend cuda_backend;

nib_status cuda_device_count(int32_t *count);
nib_status cuda_device_get(int32_t index, nib_device *device);
nib_status cuda_compiler_version(int32_t *version);

#endif
