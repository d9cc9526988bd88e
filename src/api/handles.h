/* What the opaque handles hold. Handles are counted references: a norm holds one to its quantiser,
 * a quantiser to the operation that consumes its output, and an operation to its weights. */
#ifndef NIB_HANDLES_H
#define NIB_HANDLES_H

#include "api/overlap.h"
#include "backend/backend.h"
#include "backend/shape.h"

#include <pthread.h>
#include <stdatomic.h>

enum { NOT_PACKED = -1 };

struct nib_weights {
    atomic_int references;
    const backend *backend;
    nib_weights_desc desc;
    char *memory;
    size_t slice_bytes;

    /* Packs share this lock. Preparing an operation takes it alone, so that no operation ever meets
     * a slice wider than its limit. */
    pthread_rwlock_t lock;
    nib_threads threads; /* that pack; set with the lock taken alone */
    atomic_int ops_with_limit[NIB_RANGE_ANY + 1];
    atomic_int ranges[]; /* of each expert, or NOT_PACKED */
};

struct nib_op {
    atomic_int references;
    nib_weights *weights;
    nib_options options;
    void *impl; /* the back end's; NULL if N is 0 */
    int32_t limit;
};

struct nib_moe {
    moe_layer layer;
    nib_op *gate_up, *down;
};

struct nib_quantizer {
    atomic_int references;
    nib_quantizer_desc desc; /* a layer has become its gate_up, as the consumer */
    int32_t layer_top_k;     /* 0 if there was no layer */
    void *impl;
};

static inline const backend *backend_of(nib_target target) {
    return target == NIB_CPU ? &cpu_backend : &cuda_backend;
}

static inline int64_t rows_expected(int64_t m, int64_t hint) { return hint ? min_i64(hint, m) : m; }

void weights_lock(nib_weights *weights, bool alone);
void weights_unlock(nib_weights *weights);

nib_status check_packed(const nib_weights *weights, int32_t expert);

void op_release(nib_op *op);

/* Checks `m` against the operation's own limit too. */
nib_status op_check_m(const nib_op *op, int64_t m);

/* The back end's sizes, for any `m` that has passed that check. */
size_t op_workspace_size(const nib_op *op, int64_t m);
size_t op_prepared_size(const nib_op *op, int64_t m);

/* Checks of what a quantiser is to write from `rows` rows of `cols` values, for it and for norms.
 * The prepared form's turns a layer's tokens into its consumer's `m`. */
nib_status standard_image_intake(const nib_quantizer *quantizer, const nib_matrix *given,
                                 int64_t rows, int64_t cols, nib_matrix *to);
nib_status prepared_image_intake(const nib_quantizer *quantizer, const char *rows_name,
                                 int64_t rows, int64_t *m);
nib_status check_image_cols(const nib_quantizer_desc *desc, const char *name, int64_t cols);

static inline const char *prepared_size_query(const nib_quantizer *quantizer) {
    return quantizer->layer_top_k ? "nib_moe_prepared_size" : "nib_prepared_size";
}

/* Every expert's packed memory, as something that is read. */
void use_weights(memory_use *use, const char *name, const nib_weights *weights);

/* Bytes in a row of Y, and in a bias. */
int64_t y_row_bytes(const nib_op *op);
int64_t bias_bytes(const nib_op *op, nib_format type);

/* Checks of the fields that nib_run_args and nib_moe_args share. `threads` may be NULL. */
nib_status check_threads(const char *owner, const nib_threads *threads);

/* Of `rows` of `cols` ids, which a GPU needs adjacent. */
nib_status complete_ids_stride(nib_target target, const char *field, int64_t rows, int64_t cols,
                               bool is_int64, int64_t *stride);

nib_status check_expert_map(const int32_t *map, int32_t size);
/* Y, or an array of its type and shape. NULL passes. */
nib_status complete_like_y(const nib_op *op, int64_t rows, const char *field, const void *array,
                           const char *stride_field, int64_t *stride);
nib_status complete_bias(const char *field, const void *bias, nib_format *type);

nib_status moe_check_tokens(const nib_moe *moe, int64_t tokens);

#endif
