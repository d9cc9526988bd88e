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

void quantize_by(nib_quantizer_desc desc, const nib_matrix *x, const nib_matrix *to) {
    desc.size = sizeof desc;
    desc.to = to->encoding;
    nib_quantizer *quantizer;
    check(nib_quantizer_create(&desc, &quantizer));
    check(nib_quantize(quantizer, x, to, NULL));
    nib_quantizer_destroy(quantizer);
}

void quantize_on_host(const nib_matrix *x, const nib_matrix *to) {
    quantize_by((nib_quantizer_desc){.rounding = NIB_ROUND_CEIL}, x, to);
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
                      .experts = desc->experts ? desc->experts : 1,
                      .weights = (nib_weights **)allocate((size_t)copies, sizeof(nib_weights *)),
                      .ops = (nib_op **)allocate((size_t)copies, sizeof(nib_op *)),
                      .run = {.size = sizeof self->run, .bias_type = layer->bias_type}};
    if (layer->bias) {
        size_t each = (size_t)(desc->n * float_bytes(layer->bias_type));
        char *bias = arena_alloc(&self->memory, (size_t)self->experts * each);
        for (int32_t expert = 0; expert < self->experts; expert++)
            check(nib_copy(desc->target, bias + (size_t)expert * each, layer->bias, each));
        self->run.bias = bias;
    }

    arena staging = {.target = desc->target};
    nib_matrix source =
        desc->target == NIB_CPU ? *layer->weights : upload_matrix(&staging, layer->weights);
    for (int32_t i = 0; i < copies; i++) {
        check(
            nib_weights_create(desc, arena_alloc(&self->memory, bytes), bytes, &self->weights[i]));
        for (int32_t expert = 0; expert < self->experts; expert++)
            check(nib_pack(self->weights[i], expert, &source, NULL, &self->range));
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

nib_status product_prepare(product *self, const nib_options *options) {
    destroy_operations(self);
    self->out_type = options->out_type;
    self->layout = options->layout;
    nib_status status = NIB_OK;
    for (int32_t i = 0; i < self->copies && status == NIB_OK; i++)
        status = nib_prepare(self->weights[i], options, &self->ops[i]);
    return status;
}

static size_t y_bytes(const product *self) {
    return (size_t)self->x.rows * (size_t)self->n * (size_t)float_bytes(self->out_type);
}

/* All ones is NaN in every float type, so an element that a kernel skips cannot pass for right. */
static void *upload_nans(arena *memory, size_t bytes) {
    void *host = memset(allocate(bytes, 1), 0xFF, bytes), *copy = upload(memory, host, bytes);
    free(host);
    return copy;
}

static int64_t routing_length(const product *self) {
    return self->layout == NIB_INDEXED ? self->run.m : self->experts + 1;
}

/* Few rows each get an expert of their own, and many are drawn uniformly. */
static void draw_routing(const product *self, int32_t turn, int32_t *routing) {
    int64_t m = self->run.m, experts = self->experts;
    for (int64_t row = 0; row < m && self->layout != NIB_MASKED; row++) {
        int64_t expert =
            m > experts ? (int64_t)(random_bits() % (uint64_t)experts) : turn * m + row;
        if (self->layout == NIB_INDEXED)
            routing[row] = (int32_t)expert;
        else
            routing[expert + 1]++;
    }
    for (int64_t expert = 0; expert < experts; expert++) {
        if (self->layout == NIB_CONTIGUOUS)
            routing[expert + 1] += routing[expert];
        else if (self->layout == NIB_MASKED)
            routing[expert] = (int32_t)m;
    }
}

static void route_rows(product *self) {
    int64_t m = self->run.m = self->x.rows / (self->layout == NIB_MASKED ? self->experts : 1);
    self->routings = m && m < self->experts ? (int32_t)(self->experts / m) : 1;
    self->run.routing = NULL;
    if (self->layout == NIB_DENSE)
        return;
    size_t count = (size_t)(self->routings * routing_length(self));
    int32_t *routing = allocate(count, sizeof *routing);
    for (int32_t turn = 0; turn < self->routings; turn++)
        draw_routing(self, turn, routing + turn * routing_length(self));
    self->run.routing = upload(&self->input_memory, routing, count * sizeof *routing);
    free(routing);
}

nib_plan product_bind(product *self, const nib_matrix *x) {
    arena_free(&self->input_memory);
    nib_run_args *run = &self->run;
    self->x = upload_matrix(&self->input_memory, x);
    route_rows(self);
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
    if (run.routing)
        run.routing = (const int32_t *)run.routing + call % self->routings * routing_length(self);
    return nib_run(self->ops[call / self->routings % self->copies], &run);
}

void *product_run(product *self) {
    void *y = allocate(y_bytes(self), 1);
    check(run_call(self, 0, NULL));
    if (y_bytes(self))
        check(nib_copy(self->memory.target, y, self->run.y, y_bytes(self)));
    return y;
}

double product_time(product *self, int32_t calls) {
    int32_t rotation = self->copies * self->routings;
    calls = (int32_t)ceil_div(calls, rotation) * rotation;
    double microseconds;
    check(nib_time(self->memory.target, run_call, self, calls, &microseconds));
    return microseconds;
}

label plan_label(const nib_plan *plan) {
    label result;
    int length = snprintf(result.text, sizeof result.text, "%s/%s", nib_kernel_name(plan->kernel),
                          plan->route);
    if (plan->kernel != NIB_KERNEL_CPU)
        snprintf(result.text + length, sizeof result.text - (size_t)length, " %dx%dx%d%s",
                 plan->block_m, plan->block_n, plan->block_k,
                 plan->fell_back ? " fallback"
                 : plan->tuned   ? " tuned"
                                 : "");
    return result;
}
