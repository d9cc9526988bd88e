/* The matrix multiplication: from rows and routing to calls of the kernels.
 *
 * The rows of Y are sorted by expert and cut into batches. A pass converts the rows of X of some
 * batches, and then multiplies each batch by each strip of its expert. No sum is ever split between
 * tasks, so bits depend on no thread.
 */
#include "cpu/cpu.h"
#include "format/codec.h"

enum { PASS_ROWS = 4 * TASK_ROWS, PASS_BATCHES = 64, TASKS_PER_THREAD = 8 };

/* Reading weights takes as long as multiplying them by this many rows. */
enum { READ_COST = 4 };

/* Rows of one expert. `first` counts from the start of the pass. */
typedef struct batch {
    int32_t expert;
    int first, rows;
} batch;

typedef struct multiply_job {
    const cpu_op *op;
    const nib_matrix *x;
    const nib_run_args *args;
    epilogue_params epilogue;
    const cpu_kernels *kernels;
    int64_t strips, input_row_bytes;

    /* Of the current pass. */
    batch batches[PASS_BATCHES];
    int batch_count, rows;
    int64_t batch_tasks;
    const int32_t *y_rows;
    output_row *outputs;
    uint8_t *inputs;
} multiply_job;

/* ---- Scratch memory ---- */

static int64_t input_row_bytes(const cpu_op *op) {
    return ceil_div(op->packing.blocks, chunk_blocks(op->route)) * input_chunk_bytes(op->route);
}

/* Byte offsets. The start of each expert's rows comes first. */
typedef struct scratch_layout {
    int64_t places, y_rows, outputs, inputs, bytes;
} scratch_layout;

static scratch_layout scratch_of(const cpu_op *op, int64_t m) {
    int64_t rows = output_rows(&op->desc, op->options.layout, m), held = min_i64(rows, PASS_ROWS);
    scratch_layout at = {.places = 4 * (op->desc.experts + 1)};
    at.y_rows = at.places + 4 * rows;
    at.outputs = round_up(at.y_rows + 4 * rows, 16);
    at.inputs = round_up(at.outputs + held * (int64_t)sizeof(output_row), 16);
    at.bytes =
        at.inputs + held * input_row_bytes(op) + LINE; /* the inputs move up to a line's start */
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
        return local_expert(id_at(args->routing, args->routing_int64, args->routing_cols,
                                  args->routing_stride, row),
                            args->expert_map, args->expert_map_size, job->op->desc.experts);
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
void cpu_sort_by_expert(int32_t *places, int64_t count, int32_t experts, int32_t *offsets) {
    memset(offsets, 0, (experts + 1) * sizeof *offsets);
    for (int64_t i = 0; i < count; i++)
        if (places[i] != NO_EXPERT)
            offsets[places[i]]++;
    for (int32_t expert = 0; expert < experts; expert++)
        offsets[expert + 1] += offsets[expert];
    for (int64_t i = count - 1; i >= 0; i--)
        if (places[i] != NO_EXPERT)
            places[i] = --offsets[places[i]];
}

/* A row's expert is found only once, so routing that changes meanwhile leads nowhere wild. */
static void sort_rows(const multiply_job *job, int32_t *offsets, int32_t *places, int32_t *y_rows) {
    const nib_weights_desc *desc = &job->op->desc;
    int64_t rows = output_rows(desc, job->op->options.layout, job->args->m);
    for (int64_t row = 0; row < rows; row++)
        places[row] = expert_of(job, row);
    cpu_sort_by_expert(places, rows, desc->experts, offsets);
    for (int64_t row = 0; row < rows; row++)
        if (places[row] != NO_EXPERT)
            y_rows[places[row]] = (int32_t)row;
}

/* ---- A pass ---- */

static const uint8_t *slice_of(const multiply_job *job, const batch *b) {
    return job->op->packed + b->expert * job->op->packing.slice_bytes;
}

static void convert_task(void *argument, int64_t index) {
    const multiply_job *job = argument;
    const cpu_packing *p = &job->op->packing;
    const batch *b = job->batches;
    while (index >= b->first + b->rows)
        b++;
    int64_t y_row = job->y_rows[index], chunk_bytes = input_chunk_bytes(job->op->route);
    input_row input = {job->x, y_row / job->args->top_k};
    if (job->op->desc.weights.flags & NIB_HAS_COLUMN_ORDER)
        input.order = (const int32_t *)(slice_of(job, b) + p->order_offset);
    uint8_t *to = job->inputs + b->first * job->input_row_bytes + (index - b->first) * chunk_bytes;
    job->outputs[index] = (output_row){
        .input = input,
        .y_row = y_row,
        .scale = matrix_outer_scale(job->x, input.row),
        .router_weight = job->epilogue.row_weights ? job->epilogue.row_weights[y_row] : 1,
        .sizes = job->kernels->convert(p, job->op->route, &input, to, b->rows * chunk_bytes),
    };
}

static strip_epilogue epilogue_for(const multiply_job *job, const batch *b, int64_t strip) {
    const cpu_packing *p = &job->op->packing;
    const epilogue_params *params = &job->epilogue;
    int width = p->halves ? PANEL : STRIP;
    strip_epilogue epilogue = {
        .rows = (const strip_rows *)(slice_of(job, b) + p->strips_offset) + strip,
        .params = params,
        .out_type = job->op->options.out_type,
        .first_col = strip * width,
        .columns = (int)min_i64(width, (p->halves ? p->n / 2 : p->n) - strip * width),
    };
    for (int panel = 0; params->bias && panel < 2; panel++) {
        row_range rows = packing_rows(p, 2 * strip + panel);
        for (int i = 0; i < rows.count; i++)
            epilogue.bias[panel * PANEL + i] =
                float_load(params->bias, b->expert * p->n + rows.first + i, params->bias_type);
    }
    return epilogue;
}

static void multiply_strip(const multiply_job *job, const batch *b, int64_t strip) {
    const cpu_packing *p = &job->op->packing;
    const cpu_kernels *kernels = job->kernels;
    const uint8_t *panel = slice_of(job, b) + 2 * strip * p->panel_bytes;
    const uint8_t *x = job->inputs + b->first * job->input_row_bytes;
    weight_strip w = {p, {panel, panel + (2 * strip + 1 < p->panels ? p->panel_bytes : 0)}};
    strip_epilogue epilogue = epilogue_for(job, b, strip);
    __builtin_prefetch(epilogue.rows);
    __builtin_prefetch(epilogue.rows->scales + PANEL);
    __builtin_prefetch(&epilogue.rows->nonzero);

    _Alignas(LINE) float sums[TASK_ROWS][STRIP];
    cpu_route route = job->op->route;
    flush_subnormals(true); /* `finish` redoes any sum that this may have spoilt */
    bool streams_floats = !job->op->options.batch_invariant && !p->form.is_verbatim;
    if (b->rows == 1 && (route == ROUTE_INT8 || streams_floats))
        kernels->stream(&w, route, x, sums[0]);
    else
        kernels->tiles(&w, route, x, b->rows, sums);
    flush_subnormals(false);
    kernels->finish(&w, &epilogue, &job->outputs[b->first], b->rows, sums);
}

/* Adjacent strips are one stream of memory, so the first tasks are long. The last are short, so
 * that threads end together. */
static int64_t task_start(const multiply_job *job, int64_t task) {
    double left = 1 - (double)task / (double)job->batch_tasks;
    return job->strips - (int64_t)(left * left * (double)job->strips + 0.5);
}

static void multiply_task(void *argument, int64_t index) {
    const multiply_job *job = argument;
    int64_t task = index / job->batch_count, end = task_start(job, task + 1);
    for (int64_t strip = task_start(job, task); strip < end; strip++)
        multiply_strip(job, &job->batches[index % job->batch_count], strip);
}

static void run_pass(multiply_job *job) {
    const nib_options *options = &job->op->options;
    const cpu_packing *p = &job->op->packing;
    cpu_parallel(options, convert_task, job, job->rows, (double)(job->rows * p->k));

    int64_t tallest = 0, cost = job->rows + READ_COST * job->batch_count;
    for (int i = 0; i < job->batch_count; i++)
        tallest = max_i64(tallest, job->batches[i].rows);
    int64_t wanted = TASKS_PER_THREAD * options->cpu_threads * (tallest + READ_COST);
    job->batch_tasks = min_i64(ceil_div(wanted, cost), job->strips);
    cpu_parallel(options, multiply_task, job, job->batch_count * job->batch_tasks,
                 (double)cost * (double)(p->n * p->k) / 64);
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
        .epilogue = epilogue_of(&op->options, args),
        .kernels = cpu_level_of(&op->options)->kernels,
        .input_row_bytes = input_row_bytes(op),
        .strips = ceil_div(op->packing.panels, 2),
        .y_rows = y_rows,
        .outputs = (output_row *)(base + at.outputs),
        .inputs = base + at.inputs + -(uintptr_t)(base + at.inputs) % LINE,
    };
    sort_rows(&job, offsets, (int32_t *)(base + at.places), y_rows);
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
