/* What the API layer asks of a back end.
 *
 * Arguments arrive checked and complete: full-size structs with every default filled in (strides,
 * experts, top_k, expected_m, slices, out_type, bias_type, group_rows, scale_type, and `group` for
 * formats that fix it). Calls with no rows or columns to write never arrive.
 */
#ifndef NIB_BACKEND_H
#define NIB_BACKEND_H

#include "nibble.h"

typedef struct backend {
    nib_status (*alloc)(size_t bytes, void **memory);
    void (*free)(void *memory);
    nib_status (*copy)(void *to, const void *from, size_t bytes);
    nib_status (*time)(nib_timed_work work, void *context, int32_t calls, double *microseconds);

    /* One expert's share of the packed memory: a multiple of 16. */
    size_t (*slice_bytes)(const nib_weights_desc *desc);
    /* Reports `range`, and writes the slice only if that is at most `limit`. */
    nib_status (*pack)(const nib_weights_desc *desc, const nib_matrix *source, void *slice,
                       int32_t limit, void *stream, int32_t *range);
    nib_status (*unpack)(const nib_weights_desc *desc, const void *slice, const nib_matrix *to,
                         void *stream);

    /* Best first; fails if there is none. `count` may exceed `capacity`. */
    nib_status (*plan_list)(const nib_weights_desc *desc, const nib_options *options, int64_t m,
                            nib_plan *plans, int32_t capacity, int32_t *count);
    nib_status (*compile)(const nib_weights_desc *desc, const nib_options *options, int64_t m,
                          const char *folder, int32_t *files);

    /* options->range covers the packed weights. `limit` receives the widest that `op` holds. */
    nib_status (*prepare)(const nib_weights_desc *desc, const nib_options *options,
                          const void *packed, void **op, int32_t *limit);
    void (*op_destroy)(void *op);
    void (*op_plan)(const void *op, int64_t m, int64_t expected_m, nib_plan *plan);
    size_t (*workspace_size)(const void *op, int64_t m);
    size_t (*prepared_size)(const void *op, int64_t m);
    nib_status (*run)(const void *op, const nib_run_args *args);

    /* `consumer` is this back end's `op`, or NULL. It outlives the quantiser. */
    nib_status (*quantizer_create)(const nib_quantizer_desc *desc, const void *consumer,
                                   void **quantizer);
    void (*quantizer_destroy)(void *quantizer);
    nib_status (*quantize)(const void *quantizer, const nib_matrix *x, const nib_matrix *to,
                           void *stream);
    nib_status (*quantize_prepared)(const void *quantizer, const nib_matrix *x, int64_t m,
                                    void *prepared, void *stream);
} backend;

extern const backend cpu_backend;
extern const backend cuda_backend;

nib_status cuda_device_count(int32_t *count);
nib_status cuda_device_get(int32_t index, nib_device *device);
nib_status cuda_compiler_version(int32_t *version);

#endif
