/* Running Y = X W^T on any device from host data, and checking it. */
#ifndef NIBBLE_CLI_PRODUCT_H
#define NIBBLE_CLI_PRODUCT_H

#include "output.h"

/* ---- Matrices, in memory that is freed together (product.c) ---- */

typedef struct arena {
    nib_target target;
    void **blocks;
    size_t count;
} arena;

void *arena_alloc(arena *memory, size_t bytes);
void arena_free(arena *memory);

/* Copies to the arena's device. NULL stays NULL. */
void *upload(arena *memory, const void *host, size_t bytes);
nib_matrix upload_matrix(arena *memory, const nib_matrix *host);

/* A dense F32, BF16 or F16 matrix over `data`. */
nib_matrix float_matrix(nib_format format, int64_t rows, int64_t cols, const void *data);

/* Allocates the elements and block scales for a matrix's encoding and shape; fills in strides. */
void allocate_matrix(arena *memory, nib_matrix *matrix);

void quantize_on_host(const nib_matrix *x, const nib_matrix *to);

/* Likewise, with any other settings. The size and encoding of `desc` are filled in. */
void quantize_by(nib_quantizer_desc desc, const nib_matrix *x, const nib_matrix *to);

/* ---- Products (product.c) ---- */

/* One operation per copy of the weights, so that timed calls can rotate over them. Every expert has
 * the same weights, so Y does not depend on the layout. */
typedef struct product {
    arena memory;
    int64_t n;
    nib_format out_type;
    nib_layout layout;
    int32_t copies, experts, range;
    nib_weights **weights;
    nib_op **ops;

    arena input_memory; /* for what follows, until the next product_bind */
    nib_matrix x;
    int32_t routings; /* so that few rows still visit every expert */
    nib_run_args run; /* with the first of them */
} product;

nib_weights_desc describe_product(nib_target target, const nib_matrix *weights, nib_encoding acts);

/* Packs the layer and uploads its bias. */
product *product_create(const nib_weights_desc *desc, const nib_layer *layer, int32_t copies);
void product_destroy(product *self);

/* Replaces any earlier operations. `options->out_type` must be set. */
nib_status product_prepare(product *self, const nib_options *options);

/* Uploads X, routes every row, and makes room for Y and the workspace. Returns the plan. */
nib_plan product_bind(product *self, const nib_matrix *x);

/* Runs once, and returns Y in host memory for the caller to free. */
void *product_run(product *self);

/* Median microseconds per call, over whole rotations of at least `calls`. */
double product_time(product *self, int32_t calls);

label plan_label(const nib_plan *plan);

/* ---- Seeded random data (synthetic.c) ---- */

uint64_t random_bits(void);
double random_normal(void);

/* Random codes under scales that vary by block and by row, in a CPU arena. */
nib_matrix random_matrix(arena *host, nib_encoding encoding, int64_t rows, int64_t cols);

/* ---- The float64 reference (reference.c) ---- */

typedef struct gguf_block {
    int cols, bytes;
    int factors_at, factors; /* the byte of d, and 2 if dmin follows it, or 0 if d is scattered */
} gguf_block;

/* NULL for a format that is not one of GGUF's block types. */
const gguf_block *gguf_block_of(nib_format format);

/* Writes the values of one row. Strides must be filled in. */
void reference_row(const nib_matrix *matrix, int64_t row, double *values);

typedef struct verdict {
    double error, limit; /* the largest, and the largest allowed, as shares of sum |x * w| */
    int64_t row, col;    /* of the largest */
    bool passed;
} verdict;

/* Checks every element of Y, or with `samples` above 0 about that many rows by that many columns.
 */
verdict reference_check(const nib_layer *layer, const nib_matrix *x, const nib_plan *plan,
                        const void *y, nib_format out_type, int64_t samples);

#endif
