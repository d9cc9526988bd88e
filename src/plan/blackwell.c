/* What Blackwell's own kernels need. The kernels assert these sizes. */
#include "plan/tiling.h"

#include "format/format.h"
#include "sm100/budget.h"

enum { TCGEN05_BARRIER_BYTES = 8 * (3 * MAX_STAGES + 2 * MAX_BUFFERS + 2 * MAX_ACCUMULATORS) + 16 };

/* Of four block scales, for each row of a stage. */
static int scale_words(const gemm_problem *p, const gemm_tiling *t) {
    return OPERAND_IS_SCALED(t->operand) ? t->block_k / (4 * p->desc->acts.group) : 0;
}

int token_scale_bytes(const gemm_problem *p, const gemm_tiling *t) {
    return 512 * SCALE_TILES(t->block_m, 0, scale_words(p, t));
}

/* A second accumulator hides the output, which is worth more than a third buffer of operands. */
static nib_status fit_tensor_memory(const gemm_problem *p, gemm_tiling *t) {
    int sums = ACCUMULATOR_COLUMNS(t->block_m, t->block_n);
    int buffer = BUFFER_COLUMNS(t->block_m, t->block_n, stage_row_bytes(t), scale_words(p, t));
    if (sums + 2 * buffer > TENSOR_COLUMNS)
        return nib_set_error(NIB_ERROR_UNSUPPORTED,
                             "the tcgen05 kernel's tile with block_m %d, block_n %d and block_k %d "
                             "needs %d columns of tensor memory, and the limit is %d",
                             t->block_m, t->block_n, t->block_k, sums + 2 * buffer, TENSOR_COLUMNS);
    t->accumulators = (int)min_i64(MAX_ACCUMULATORS, (TENSOR_COLUMNS - 2 * buffer) / sums);
    t->buffers = (int)min_i64(MAX_BUFFERS, (TENSOR_COLUMNS - t->accumulators * sums) / buffer);
    for (t->tmem_columns = 32; t->tmem_columns < t->accumulators * sums + t->buffers * buffer;)
        t->tmem_columns *= 2;
    return NIB_OK;
}

nib_status complete_tcgen05(const gemm_problem *p, gemm_tiling *t) {
    bool wide = OPERAND_BYTES(t->operand) == 2;
    if (t->block_m % 16 || t->block_m > 256)
        return refuse_tile(t, "block_m is a multiple of 16, up to 256");
    if (t->block_n != PANEL_N && t->block_n != 2 * PANEL_N)
        return refuse_tile(t, "block_n is 128 or 256");
    if (t->block_k != 128 && t->block_k != 256 && (!wide || t->block_k != 64))
        return refuse_tile(t, wide ? "block_k is 64, 128 or 256" : "block_k is 128 or 256");
    t->threads = TCGEN05_THREADS;
    NIB_TRY(fit_tensor_memory(p, t));

    /* No sums stay in registers. A decoder holds a unit; an output warp, 32 sums and their scales.
     */
    int decoder = packed_registers(p) + OPERAND_BITS(t->operand) + 48, output = 2 * 32 + 48;
    NIB_TRY(check_registers(t, (int)max_i64(decoder, output), TCGEN05_REGISTERS));
    t->most_ctas_per_sm = 1;

    int64_t loaded = round_up(t->block_m * stage_row_bytes(t) + stage_weight_bytes(p, t), 128);
    int scales = 512 * SCALE_TILES(t->block_m, t->block_n, scale_words(p, t));
    t->header_bytes = (int)round_up(table_bytes(t) + TCGEN05_BARRIER_BYTES, 1024);
    t->stage_bytes = (int)round_up(loaded + scales, 1024);
    t->staging_bytes = TCGEN05_STAGING_BYTES(format_get(p->options->out_type)->bits / 8);
    return NIB_OK;
}
