#include "cuda/input.h"

#include "format/matrix.h"
#include "format/mmq.h"

#include <assert.h>

static_assert(MMQ_MXFP4 == NIB_MMQ_MXFP4 && MMQ_D4 == NIB_MMQ_D4 && MMQ_DS4 == NIB_MMQ_DS4 &&
                  MMQ_D2S6 == NIB_MMQ_D2S6,
              "kernels and host number the images alike");

enum {
    WARP = 32,
    TILE_THREADS = 128,       /* of a block that has only part of a row */
    STAGED_BYTES = 56 * 1024, /* at most, for a tile under a column order */
    SURVEY_BYTES = 256,       /* of shared memory beside that */
    SHORT_ROW_CHUNKS = 128,
    MAX_GRID_Y = 65535,
};

/* The largest mantissa that does not bump an MX scale, subtracted from all ones. */
static unsigned round_up_bias(const input_config *config) {
    enum {
        ALL = 0x7FFFFF,
        ONE_AND_A_HALF = 0x400000,
        SEVEN_QUARTERS = 0x600000,
        ROOT_2 = 0x3504F3
    };
    if (config->rounding == NIB_ROUND_FLOOR)
        return 0;
    if (config->rounding == NIB_ROUND_NEAREST)
        return ALL - ROOT_2;
    return ALL - (config->acts.format == NIB_MXFP4 ? ONE_AND_A_HALF : SEVEN_QUARTERS);
}

/* Whether every row starts where the kernel's vectors can: a chunk's bytes, or at most 16. */
static bool is_aligned(const nib_matrix *matrix) {
    int64_t vector = min_i64(16, format_get(matrix->encoding.format)->bits * CHUNK_COLS / 8);
    return (uintptr_t)matrix->data % (uintptr_t)vector == 0 &&
           (matrix->rows == 1 || matrix->data_stride % vector == 0);
}

static void describe_scales(const nib_matrix *matrix, input_args *args) {
    args->scales = matrix->scales;
    args->scale_stride = matrix->scale_stride;
    args->scales_128x4 = matrix->scale_layout == NIB_SCALES_128X4;
}

static void describe_source(const input_config *config, const nib_matrix *x, input_args *args) {
    args->from = x->data;
    args->from_stride = x->data_stride;
    args->from_aligned = is_aligned(x);
    args->rows = args->padded_rows = (unsigned)x->rows;
    args->cols = (unsigned)(input_is_gated(config) ? x->cols / 2 : x->cols);
    if (!config->from_float) {
        describe_scales(x, args);
        args->from_row_scales = x->row_scales;
        return;
    }
    args->float_type = (int)x->encoding.format;
    args->activation = config->activation;
    args->round_up_bias = round_up_bias(config);
    int64_t half_bytes = (int64_t)args->cols * format_get(x->encoding.format)->bits / 8;
    if (input_is_gated(config) && config->halves != NIB_HALVES_INTERLEAVED && half_bytes % 16 != 0)
        args->from_aligned = false;
}

static void describe_standard_sink(const input_config *config, const nib_matrix *to,
                                   input_args *args) {
    args->to = to->data;
    args->to_stride = to->data_stride;
    args->to_aligned = is_aligned(to);
    args->row_chunks = (unsigned)ceil_div(args->cols, CHUNK_COLS);
    describe_scales(to, args);
    if (args->scales_128x4) {
        int block = format_get(config->acts.format)->block;
        args->padded_rows = (unsigned)round_up(args->rows, 128);
        args->row_chunks = (unsigned)(args->scale_stride * block / CHUNK_COLS);
    }
    if (input_needs_outer_scale(config)) {
        args->tensor_scale = to->tensor_scales;
        args->to_row_scales = to->tensor_scales ? NULL : to->row_scales;
    }
}

static void describe_prepared_sink(const input_config *config, const input_job *job,
                                   input_args *args) {
    if (config->form.standard) {
        int64_t bytes;
        nib_matrix to =
            prepared_matrix_of(&config->acts, args->rows, args->cols, job->prepared, &bytes);
        describe_standard_sink(config, &to, args);
        args->tensor_scale = input_needs_outer_scale(config) ? job->x->tensor_scales : NULL;
        return;
    }
    prepared_layout layout = prepared_layout_of(config->form.operand, args->rows, args->cols);
    args->to = job->prepared;
    args->to_stride = layout.row_bytes;
    args->row_chunks =
        (unsigned)(layout.row_bytes / OPERAND_BYTES(config->form.operand) / CHUNK_COLS);
    args->to_row_scales = (float *)(args->to + layout.row_scales);
    args->wide_rows = (int *)(args->to + layout.wide_rows);
    args->group_scales = (float *)(args->to + layout.group_scales);
    args->column_order = job->column_order;
    if (!config->from_float || input_needs_outer_scale(config))
        args->tensor_scale = job->x->tensor_scales;
}

input_args input_args_of(const input_config *config, const input_job *job) {
    input_args args = {0};
    describe_source(config, job->x, &args);
    if (config->mmq) {
        args.to = job->prepared;
        args.row_chunks = (unsigned)(round_up(args.cols, MMQ_ROW_COLS) / CHUNK_COLS);
        args.bank_rows = (unsigned)(args.rows / job->banks);
    } else if (config->to_prepared) {
        describe_prepared_sink(config, job, &args);
    } else {
        describe_standard_sink(config, job->to, &args);
    }
    args.survey =
        input_normalises(config) || (input_needs_outer_scale(config) && !args.tensor_scale);
    return args;
}

/* A thread takes one chunk while that leaves room on the GPU, for the least latency, and otherwise
 * several. Tiles are small, unless a row is surveyed or gathered: then the fewer the better. */
static launch divide_work(const gpu *device, const input_config *config, input_args *args) {
    int64_t chunks = max_i64(args->row_chunks, 1);
    int64_t staged_chunk_bytes =
        input_has_column_order(config) ? CHUNK_COLS * OPERAND_BYTES(config->form.operand) : 0;
    bool whole_rows = args->survey || input_has_column_order(config);
    int64_t most_threads = whole_rows ? INPUT_MAX_THREADS : TILE_THREADS;

    int64_t each =
        ceil_div(args->rows * chunks, (int64_t)device->profile.multiprocessors * INPUT_MAX_THREADS);
    if (whole_rows)
        each = max_i64(each, ceil_div(chunks, most_threads));
    each = min_i64(each, min_i64(input_most_thread_chunks(config), ceil_div(chunks, WARP)));
    int64_t staged_bytes = min_i64(STAGED_BYTES, device->profile.smem_per_block - SURVEY_BYTES);
    if (staged_chunk_bytes)
        most_threads =
            min_i64(most_threads, staged_bytes / (each * staged_chunk_bytes) / WARP * WARP);

    int64_t tiles = ceil_div(chunks, each * most_threads);
    int64_t threads = round_up(ceil_div(chunks, each * tiles), WARP);
    args->thread_chunks = (unsigned)each;
    args->block_tiles = (unsigned)(args->survey ? tiles : ceil_div(tiles, MAX_GRID_Y));
    /* Blocks start no faster than one a nanosecond, so those of short rows take several. */
    int64_t resident = (int64_t)device->profile.multiprocessors * INPUT_MAX_THREADS / threads;
    args->row_blocks =
        (unsigned)min_i64(args->padded_rows, chunks <= SHORT_ROW_CHUNKS ? resident : 1 << 30);
    return (launch){
        .grid = {args->row_blocks, (unsigned)ceil_div(tiles, args->block_tiles)},
        .threads = (int)threads,
        .smem_bytes = (int)(threads * each * staged_chunk_bytes),
    };
}

nib_status input_launch(const gpu *device, const kernel *loaded, const input_config *config,
                        const input_job *job) {
    if (job->x->rows == 0)
        return NIB_OK;

    input_args args = input_args_of(config, job);
    launch how = divide_work(device, config, &args);
    args.prefetch = job->prefetch;
    args.prefetch.blocks = (unsigned)ceil_div(job->prefetch.blocks, how.grid[1]);
    how.grid[0] += args.prefetch.blocks;
    how.pdl = job->pdl;
    how.stream = job->stream;
    return kernel_launch(loaded, &how, &args);
}
