/* Pack, prepare and run, with every array copied to the device first. */
#include "product.h"

void *arena_alloc(arena *memory, size_t bytes) {
    void **grown = (void **)reallocarray((void *)memory->blocks, memory->count + 1, sizeof *grown);
    if (!grown)
        die(EXIT_BAD_INPUT, "out of memory");
    memory->blocks = grown;
    check(nib_alloc(memory->target, bytes ? bytes : 1, &grown[memory->count]));
    return grown[memory->count++];
}

void arena_free(arena *memory) {
    for (size_t i = 0; i < memory->count; i++)
        nib_free(memory->target, memory->blocks[i]);
    free((void *)memory->blocks);
    *memory = (arena){.target = memory->target};
}

void *upload(arena *memory, const void *host, size_t bytes) {
    if (!host)
        return NULL;
    void *copy = arena_alloc(memory, bytes);
    if (bytes)
        check(nib_copy(memory->target, copy, host, bytes));
    return copy;
}

nib_matrix upload_matrix(arena *memory, const nib_matrix *host) {
    size_t data_bytes, scale_bytes, rows = (size_t)host->rows;
    size_t slices = host->slices ? (size_t)host->slices : 1;
    check(nib_matrix_bytes(host, &data_bytes, &scale_bytes));
    nib_matrix copy = *host;
    copy.data = upload(memory, host->data, data_bytes);
    copy.scales = upload(memory, host->scales, scale_bytes);
    copy.zero_points = upload(memory, host->zero_points, rows * (size_t)host->zero_stride);
    copy.column_order = upload(memory, host->column_order, (size_t)host->cols * sizeof(int32_t));
    copy.row_scales = upload(memory, host->row_scales, rows * sizeof(float));
    copy.tensor_scales = upload(memory, host->tensor_scales, slices * sizeof(float));
    return copy;
}

nib_matrix float_matrix(nib_format format, int64_t rows, int64_t cols, const void *data) {
    return (nib_matrix){.size = sizeof(nib_matrix),
                        .encoding.format = format,
                        .rows = rows,
                        .cols = cols,
                        .data = (void *)data,
                        .data_stride = cols * float_bytes(format)};
}

void allocate_matrix(arena *memory, nib_matrix *matrix) {
    size_t data_bytes, scale_bytes;
    nib_matrix row = {
        .size = sizeof row, .encoding = matrix->encoding, .rows = 1, .cols = matrix->cols};
    check(nib_matrix_bytes(&row, &data_bytes, &scale_bytes));
    matrix->size = sizeof *matrix;
    matrix->data_stride = (int64_t)data_bytes;
    matrix->scale_stride = (int64_t)scale_bytes;
    check(nib_matrix_bytes(matrix, &data_bytes, &scale_bytes));
    matrix->data = arena_alloc(memory, data_bytes);
    matrix->scales = scale_bytes ? arena_alloc(memory, scale_bytes) : NULL;
}

void quantize_on_host(const nib_matrix *x, const nib_matrix *to, nib_rounding rounding) {
    nib_quantizer_desc desc = {.size = sizeof desc, .to = to->encoding, .rounding = rounding};
    nib_quantizer *quantizer;
    check(nib_quantizer_create(&desc, &quantizer));
    check(nib_quantize(quantizer, x, to, NULL));
    nib_quantizer_destroy(quantizer);
}

nib_weights_desc describe_product(nib_target target, const nib_matrix *weights, nib_encoding acts) {
    return (nib_weights_desc){.size = sizeof(nib_weights_desc),
                              .target = target,
                              .weights = weights->encoding,
                              .acts = acts,
                              .n = weights->rows,
                              .k = weights->cols};
}

product *product_create(const nib_weights_desc *desc, const nib_layer *layer, int32_t copies) {
    size_t bytes;
    check(nib_packed_size(desc, &bytes));
    product *self = allocate(1, sizeof *self);
    *self = (product){.memory.target = desc->target,
                      .input_memory.target = desc->target,
                      .n = desc->n,
                      .copies = copies,
                      .weights = (nib_weights **)allocate((size_t)copies, sizeof(nib_weights *)),
                      .ops = (nib_op **)allocate((size_t)copies, sizeof(nib_op *)),
                      .run = {.size = sizeof self->run, .bias_type = layer->bias_type}};
    self->run.bias =
        upload(&self->memory, layer->bias, (size_t)(desc->n * float_bytes(layer->bias_type)));

    arena staging = {.target = desc->target};
    nib_matrix source =
        desc->target == NIB_CPU ? *layer->weights : upload_matrix(&staging, layer->weights);
    for (int32_t i = 0; i < copies; i++) {
        check(
            nib_weights_create(desc, arena_alloc(&self->memory, bytes), bytes, &self->weights[i]));
        check(nib_pack(self->weights[i], 0, &source, NULL, NULL));
    }
    arena_free(&staging);
    return self;
}

static void destroy_operations(product *self) {
    for (int32_t i = 0; i < self->copies && self->ops[i]; i++) {
        nib_op_destroy(self->ops[i]);
        self->ops[i] = NULL;
    }
}

void product_destroy(product *self) {
    destroy_operations(self);
    for (int32_t i = 0; i < self->copies; i++)
        nib_weights_destroy(self->weights[i]);
    arena_free(&self->input_memory);
    arena_free(&self->memory);
    free((void *)self->weights);
    free((void *)self->ops);
    free(self);
}

void product_prepare(product *self, const nib_options *options) {
    destroy_operations(self);
    self->out_type = options->out_type;
    for (int32_t i = 0; i < self->copies; i++)
        check(nib_prepare(self->weights[i], options, &self->ops[i]));
}

static size_t y_bytes(const product *self) {
    return (size_t)self->run.m * (size_t)self->n * (size_t)float_bytes(self->out_type);
}

/* All ones is NaN in every float type, so an element that a kernel skips cannot pass for right. */
static void *upload_nans(arena *memory, size_t bytes) {
    void *host = memset(allocate(bytes, 1), 0xFF, bytes), *copy = upload(memory, host, bytes);
    free(host);
    return copy;
}

nib_plan product_bind(product *self, const nib_matrix *x) {
    arena_free(&self->input_memory);
    nib_run_args *run = &self->run;
    self->x = upload_matrix(&self->input_memory, x);
    run->m = x->rows;
    run->x = &self->x;
    run->y = upload_nans(&self->input_memory, y_bytes(self));
    check(nib_workspace_size(self->ops[0], run->m, &run->workspace_bytes));
    run->workspace = upload_nans(&self->input_memory, run->workspace_bytes);
    nib_plan plan = {.size = sizeof plan};
    check(nib_op_plan(self->ops[0], run->m, 0, &plan));
    return plan;
}

static nib_status run_call(void *context, int32_t call, void *stream) {
    const product *self = context;
    nib_run_args run = self->run;
    run.stream = stream;
    return nib_run(self->ops[call % self->copies], &run);
}

void *product_run(product *self) {
    void *y = allocate(y_bytes(self), 1);
    check(run_call(self, 0, NULL));
    if (y_bytes(self))
        check(nib_copy(self->memory.target, y, self->run.y, y_bytes(self)));
    return y;
}

double product_time(product *self, int32_t calls) {
    double microseconds;
    check(nib_time(self->memory.target, run_call, self, calls, &microseconds));
    return microseconds;
}

label plan_label(const nib_plan *plan) {
    label result;
    int length = snprintf(result.text, sizeof result.text, "%s/%s", nib_kernel_name(plan->kernel),
                          plan->route);
    if (plan->kernel != NIB_KERNEL_CPU)
        snprintf(result.text + length, sizeof result.text - (size_t)length, " %dx%dx%d",
                 plan->block_m, plan->block_n, plan->block_k);
    return result;
}
