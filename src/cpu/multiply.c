/* The matrix multiplication: from rows and routing to calls of the kernels.
 *
 * The rows of Y are sorted by expert and cut into batches. A pass converts the rows of X of some
 * batches, and then multiplies each batch by each strip of its expert. No sum is ever split between
 * tasks, and every row is summed in one order, so bits depend on no thread and on no other row.
 */
#include "cpu/cpu.h"
#include "format/codec.h"

enum { PASS_ROWS = 4 * TASK_ROWS, PASS_BATCHES = 64, TASKS_PER_THREAD = 16 };

/* Rows of one expert. `first` counts from the start of the pass. */
typedef struct batch {
    int32_t expert;
    int first, rows;
} batch;

typedef struct multiply_job {
    const cpu_op *op;
    const nib_matrix *x;
    const nib_run_args *args;
    const cpu_kernels *kernels;
    cpu_route route;
    int64_t strips, input_row_bytes;

    /* Of the current pass. */
    batch batches[PASS_BATCHES];
    int batch_count, rows;
    int64_t task_strips, batch_tasks;
    const int32_t *y_rows;
    output_row *outputs;
    uint8_t *inputs;
} multiply_job;

/* ---- Routes and scratch memory ---- */

static bool has_route(const cpu_op *op, cpu_route route) {
    const nib_encoding *acts = &op->desc.acts;
    nib_cpu_level level = op->options.cpu_level;
    if (route == ROUTE_INT8)
        return level >= NIB_CPU_LEVEL_AVX2 && acts->format == NIB_Q8_1 &&
               !(op->desc.weights.flags & NIB_HAS_COLUMN_ORDER);
    bool has_float_scales = format_get(acts->format)->scale == SCALE_FLOAT && acts->group;
    return level == NIB_CPU_LEVEL_AVX512_BF16 && op->packing.codes != CODES_F16 &&
           acts->format != NIB_F16 && acts->format != NIB_Q8_1 && !has_float_scales;
}

/* A few rows to an expert are quicker through F32, which can decode in registers. */
cpu_route cpu_route_of(const cpu_op *op, int64_t expected_m) {
    if (has_route(op, ROUTE_INT8))
        return ROUTE_INT8;
    nib_layout layout = op->options.layout;
    int sharing = layout == NIB_INDEXED || layout == NIB_CONTIGUOUS ? op->desc.experts : 1;
    bool many = op->options.batch_invariant || expected_m > sharing;
    return many && has_route(op, ROUTE_BF16) ? ROUTE_BF16 : ROUTE_F32;
}

static int64_t input_row_bytes(const cpu_op *op, cpu_route route) {
    return ceil_div(op->packing.blocks, chunk_blocks(route)) * input_chunk_bytes(route);
}

/* Byte offsets. The start of each expert's rows comes first. */
typedef struct scratch_layout {
    int64_t y_rows, outputs, inputs, bytes;
} scratch_layout;

static scratch_layout scratch_of(const cpu_op *op, int64_t m) {
    int64_t rows = output_rows(&op->desc, op->options.layout, m), held = min_i64(rows, PASS_ROWS);
    int64_t widest = has_route(op, ROUTE_INT8)
                         ? input_row_bytes(op, ROUTE_INT8)
                         : max_i64(input_row_bytes(op, ROUTE_BF16), input_row_bytes(op, ROUTE_F32));
    scratch_layout at = {.y_rows = 4 * (op->desc.experts + 1)};
    at.outputs = round_up(at.y_rows + 4 * rows, 16);
    at.inputs = round_up(at.outputs + held * (int64_t)sizeof(output_row), 16);
    at.bytes = at.inputs + held * widest + LINE; /* the inputs move up to a line's start */
    return at;
}

size_t cpu_scratch_bytes(const cpu_op *op, int64_t m) { return scratch_of(op, m).bytes; }

/* ---- Routing ---- */

static int64_t routing_at(const nib_run_args *args, int64_t index) {
    return integer_at(args->routing, args->routing_int64, index);
}

static int32_t contiguous_expert(const nib_run_args *args, int32_t experts, int64_t row) {
    int32_t low = 0, high = experts;
    while (high - low > 1) {
        int32_t middle = (low + high) / 2;
        if (routing_at(args, middle) <= row)
            low = middle;
        else
            high = middle;
    }
    return routing_at(args, low) <= row && row < routing_at(args, high) ? low : NO_EXPERT;
}

static int32_t expert_of(const multiply_job *job, int64_t row) {
    const nib_run_args *args = job->args;
    switch (job->op->options.layout) {
    case NIB_INDEXED:
        return local_expert(routing_at(args, row), args->expert_map, args->expert_map_size,
                            job->op->desc.experts);
    case NIB_CONTIGUOUS:
        return contiguous_expert(args, job->op->desc.experts, row);
    case NIB_MASKED:
        return row % args->m < routing_at(args, row / args->m) ? (int32_t)(row / args->m)
                                                               : NO_EXPERT;
    default:
        return 0;
    }
}

/* A counting sort. Each offset starts at its expert's end, and steps back to the beginning. */
static void sort_rows(const multiply_job *job, int32_t *offsets, int32_t *y_rows) {
    const nib_weights_desc *desc = &job->op->desc;
    int64_t rows = output_rows(desc, job->op->options.layout, job->args->m);
    memset(offsets, 0, (desc->experts + 1) * sizeof *offsets);
    for (int64_t row = 0; row < rows; row++) {
        int32_t expert = expert_of(job, row);
        if (expert != NO_EXPERT)
            offsets[expert]++;
    }
    for (int32_t expert = 0; expert < desc->experts; expert++)
        offsets[expert + 1] += offsets[expert];
    for (int64_t row = rows - 1; row >= 0; row--) {
        int32_t expert = expert_of(job, row);
        if (expert != NO_EXPERT)
            y_rows[--offsets[expert]] = (int32_t)row;
    }
}

/* ---- A pass ---- */

static const uint8_t *slice_of(const multiply_job *job, const batch *b) {
    return job->op->packed + b->expert * job->op->packing.slice_bytes;
}

static void convert_task(void *argument, int64_t index) {
    const multiply_job *job = argument;
    const nib_run_args *args = job->args;
    const cpu_packing *p = &job->op->packing;
    const batch *b = job->batches;
    while (index >= b->first + b->rows)
        b++;
    int64_t y_row = job->y_rows[index], chunk_bytes = input_chunk_bytes(job->route);
    input_row input = {job->x, y_row / args->top_k};
    if (job->op->desc.weights.flags & NIB_HAS_COLUMN_ORDER)
        input.order = (const int32_t *)(slice_of(job, b) + p->order_offset);
    uint8_t *to = job->inputs + b->first * job->input_row_bytes + (index - b->first) * chunk_bytes;
    job->outputs[index] = (output_row){
        .input = input,
        .y = (char *)args->y + y_row * args->y_stride,
        .scale = matrix_outer_scale(job->x, input.row),
        .router_weight = args->row_weights ? args->row_weights[y_row] : 1,
        .least_sum = job->kernels->convert(p, job->route, &input, to, b->rows * chunk_bytes),
    };
}

static void fill_epilogue(const multiply_job *job, const batch *b, int64_t strip,
                          strip_epilogue *epilogue) {
    const cpu_packing *p = &job->op->packing;
    const nib_run_args *args = job->args;
    *epilogue = (strip_epilogue){.activation = job->op->options.activation,
                                 .halves = p->halves,
                                 .out_type = job->op->options.out_type};
    const float *scales = (const float *)(slice_of(job, b) + p->row_scales_offset) + strip * STRIP;
    for (int lane = 0; lane < STRIP; lane += PANEL) {
        row_range rows = packing_rows(p, 2 * strip + lane / PANEL);
        for (int i = 0; i < rows.count; i++) {
            epilogue->scales[lane + i] = packing_unit(p) * scales[lane + i];
            epilogue->in_use[lane + i] = -1;
        }
        for (int i = 0; args->bias && i < rows.count; i++)
            epilogue->bias[lane + i] =
                float_load(args->bias, b->expert * p->n + rows.first + i, args->bias_type);
        epilogue->columns += rows.count;
    }
    epilogue->columns /= p->halves ? 2 : 1;
}

static void multiply_strip(const multiply_job *job, const batch *b, int64_t strip) {
    const cpu_packing *p = &job->op->packing;
    const cpu_kernels *kernels = job->kernels;
    const uint8_t *panel = slice_of(job, b) + 2 * strip * p->panel_bytes;
    const uint8_t *x = job->inputs + b->first * job->input_row_bytes;
    weight_strip w = {p, {panel, panel + (2 * strip + 1 < p->panels ? p->panel_bytes : 0)}};
    _Alignas(LINE) float sums[TASK_ROWS][STRIP];
    int64_t chunk_bytes = input_chunk_bytes(job->route);
    if (kernels->stream && job->route != ROUTE_BF16 && b->rows <= STREAM_ROWS)
        for (int row = 0; row < b->rows; row++)
            kernels->stream(&w, job->route, x + row * chunk_bytes, b->rows * chunk_bytes,
                            sums[row]);
    else
        kernels->tiles(&w, job->route, x, b->rows, sums);

    strip_epilogue epilogue;
    fill_epilogue(job, b, strip, &epilogue);
    for (int row = 0; row < b->rows; row++)
        kernels->finish(&w, &epilogue, &job->outputs[b->first + row],
                        strip * (p->halves ? PANEL : STRIP), sums[row]);
}

static void multiply_task(void *argument, int64_t index) {
    const multiply_job *job = argument;
    int64_t first = index % job->batch_tasks * job->task_strips;
    for (int64_t strip = first; strip < min_i64(first + job->task_strips, job->strips); strip++)
        multiply_strip(job, &job->batches[index / job->batch_tasks], strip);
}

static void run_pass(multiply_job *job) {
    const nib_options *options = &job->op->options;
    const cpu_packing *p = &job->op->packing;
    cpu_parallel(options, convert_task, job, job->rows, (double)(job->rows * p->k));

    /* Adjacent strips are one stream of memory, so a task takes as many as balance allows. */
    int64_t wanted = TASKS_PER_THREAD * cpu_thread_count(options) * ceil_div(job->rows, 32);
    job->task_strips = ceil_div(job->strips, ceil_div(wanted, job->batch_count));
    job->batch_tasks = ceil_div(job->strips, job->task_strips);
    cpu_parallel(options, multiply_task, job, job->batch_count * job->batch_tasks,
                 (job->rows + 4.0 * job->batch_count) * (double)(p->n * p->k) / 64);
    job->y_rows += job->rows;
    job->rows = job->batch_count = 0;
}

void cpu_multiply(const cpu_op *op, const nib_matrix *x, const nib_run_args *args, void *scratch) {
    scratch_layout at = scratch_of(op, args->m);
    uint8_t *base = scratch;
    int32_t *offsets = scratch, *y_rows = (int32_t *)(base + at.y_rows);
    multiply_job job = {
        .op = op,
        .x = x,
        .args = args,
        .kernels = cpu_kernels_of(op->options.cpu_level),
        .route = cpu_route_of(op, args->expected_m),
        .strips = ceil_div(op->packing.panels, 2),
        .y_rows = y_rows,
        .outputs = (output_row *)(base + at.outputs),
        .inputs = base + at.inputs + -(uintptr_t)(base + at.inputs) % LINE,
    };
    job.input_row_bytes = input_row_bytes(op, job.route);
    sort_rows(&job, offsets, y_rows);
    for (int32_t expert = 0; expert < op->desc.experts; expert++)
        for (int64_t left = offsets[expert + 1] - offsets[expert]; left;) {
            int64_t even = round_up(ceil_div(left, ceil_div(left, TASK_ROWS)), TILE_ROWS);
            int rows = (int)min_i64(even, left);
            if (job.rows + rows > PASS_ROWS || job.batch_count == PASS_BATCHES)
                run_pass(&job);
            job.batches[job.batch_count++] = (batch){expert, job.rows, rows};
            job.rows += rows;
            left -= rows;
        }
    if (job.rows)
        run_pass(&job);
}
