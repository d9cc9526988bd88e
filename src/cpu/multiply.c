/* The matrix multiplication.
 *
 * Tiles are decoded to doubles, which hold any element times any block scale and the product of any
 * two. Each output is one sum in order of K, so its bits depend on no tile, thread or other row.
 */
#include "cpu/cpu.h"
#include "format/codec.h"

/* A task covers SPAN rows of Y, and groups them by expert. LANES sums advance side by side. */
enum { SPAN = 512, LANES = 16 };

typedef struct multiply_job {
    const cpu_op *op;
    const nib_matrix *x;
    const nib_run_args *args;
    int64_t rows, cols; /* of Y */
    int parts;          /* weight rows for each column of Y */
    int64_t column_tiles;
    size_t slice_bytes;
} multiply_job;

typedef struct tile {
    int32_t expert;
    int rows, weight_rows;
    int64_t first_col;
    int64_t y_row[TILE_M];
    int64_t weight_row[TILE_N]; /* a gate, then its up */
} tile;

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

/* The values of a row of X that meet these stored columns of the weights. */
static void read_input(const nib_matrix *x, int64_t row, const int32_t *order, int64_t col,
                       int count, double *values) {
    if (!order) {
        matrix_read(x, row, col, count, values);
        return;
    }
    for (int i = 0; i < count; i++)
        matrix_read(x, row, order[col + i], 1, &values[i]);
}

static void accumulate(const double *x, const double *panel, int count, double *sums) {
    double lanes[LANES];
    memcpy(lanes, sums, sizeof lanes);
    for (int64_t k = 0; k < count; k++)
#pragma omp simd
        for (int lane = 0; lane < LANES; lane++)
            lanes[lane] += x[k] * panel[k * LANES + lane];
    memcpy(sums, lanes, sizeof lanes);
}

static void sum_tile(const multiply_job *job, const nib_matrix *w, const tile *t,
                     double sums[TILE_M][TILE_N]) {
    double inputs[TILE_M][TILE_K], panel[TILE_K * LANES], decoded[TILE_K];
    memset(sums, 0, t->rows * sizeof sums[0]);
    memset(panel, 0, sizeof panel);
    for (int64_t col = 0; col < w->cols; col += TILE_K) {
        int count = (int)min_i64(TILE_K, w->cols - col);
        for (int i = 0; i < t->rows; i++)
            read_input(job->x, t->y_row[i] / job->args->top_k, w->column_order, col, count,
                       inputs[i]);
        for (int first = 0; first < t->weight_rows; first += LANES) {
            for (int lane = 0; lane < LANES && first + lane < t->weight_rows; lane++) {
                matrix_read(w, t->weight_row[first + lane], col, count, decoded);
                for (int k = 0; k < count; k++)
                    panel[k * LANES + lane] = decoded[k];
            }
            for (int i = 0; i < t->rows; i++)
                accumulate(inputs[i], panel, count, &sums[i][first]);
        }
    }
}

static void write_row(const multiply_job *job, const nib_matrix *w, const tile *t, int64_t y_row,
                      const double *sums) {
    const nib_run_args *args = job->args;
    const nib_options *options = &job->op->options;
    double x_scale = matrix_outer_scale(job->x, y_row / args->top_k);
    float router_weight = args->row_weights ? args->row_weights[y_row] : 1;
    for (int j = 0; j < t->weight_rows; j += job->parts) {
        float pair[2] = {0, 0};
        for (int part = 0; part < job->parts; part++) {
            int64_t n = t->weight_row[j + part];
            double value = x_scale * w->row_scales[n] * sums[j + part];
            if (args->bias)
                value += float_load(args->bias, t->expert * w->rows + n, args->bias_type);
            pair[part] = (float)value;
        }
        float_store((char *)args->y + y_row * args->y_stride, t->first_col + j / job->parts,
                    options->out_type,
                    router_weight * cpu_activate(options->activation, pair[0], pair[1], NIB_F32));
    }
}

static void multiply_tile(const multiply_job *job, const tile *t) {
    const nib_weights_desc *desc = &job->op->desc;
    nib_matrix w = cpu_stored_matrix(&desc->weights, desc->n, desc->k,
                                     job->op->packed + t->expert * job->slice_bytes);
    double sums[TILE_M][TILE_N];
    sum_tile(job, &w, t, sums);
    for (int i = 0; i < t->rows; i++)
        write_row(job, &w, t, t->y_row[i], sums[i]);
}

static void multiply_task(void *argument, int64_t index) {
    const multiply_job *job = argument;
    tile t = {.first_col = index % job->column_tiles * (TILE_N / job->parts)};
    t.weight_rows = (int)min_i64(TILE_N, (job->cols - t.first_col) * job->parts);
    for (int j = 0; j < t.weight_rows; j++)
        t.weight_row[j] = half_index(job->op->desc.halves, job->cols, t.first_col + j / job->parts,
                                     j % job->parts);

    int64_t first_row = index / job->column_tiles * SPAN;
    int rows = (int)min_i64(SPAN, job->rows - first_row);
    int32_t pending[SPAN];
    for (int i = 0; i < rows; i++)
        pending[i] = expert_of(job, first_row + i);
    for (int start = 0; start < rows; start++) {
        if (pending[start] == NO_EXPERT)
            continue;
        t.expert = pending[start];
        t.rows = 0;
        for (int i = start; i < rows && t.rows < TILE_M; i++)
            if (pending[i] == t.expert) {
                t.y_row[t.rows++] = first_row + i;
                pending[i] = NO_EXPERT;
            }
        multiply_tile(job, &t);
    }
}

void cpu_multiply(const cpu_op *op, const nib_matrix *x, const nib_run_args *args) {
    /* Decoding a weight costs about as much as this many rows of multiply-adds. */
    const double decode_rows = 4;
    const nib_weights_desc *desc = &op->desc;
    multiply_job job = {.op = op, .x = x, .args = args, .parts = desc->halves ? 2 : 1};
    job.rows = output_rows(desc, op->options.layout, args->m);
    job.cols = output_cols(desc);
    job.column_tiles = ceil_div(desc->n, TILE_N);
    job.slice_bytes = cpu_stored_bytes(&desc->weights, desc->n, desc->k);
    cpu_parallel(&op->options, multiply_task, &job, job.column_tiles * ceil_div(job.rows, SPAN),
                 ((double)job.rows + decode_rows) * (double)(desc->n * desc->k));
}
