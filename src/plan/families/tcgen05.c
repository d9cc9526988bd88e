/* tcgen05: sm100 and sm103, through tensor memory. Its costs are not fitted, but a stage's least
 * time follows what tests/blackwell/time_loads.py finds on an H100. */
#include "plan/families/shared.h"

#include "sm100/budget.h"

enum { TCGEN05_BARRIER_BYTES = 8 * (3 * MAX_STAGES + 2 * MAX_BUFFERS + 4) + 16 };

/* Hiding the output is worth more than a third buffer of operands. So the accumulators lie apart
 * if they can, and otherwise overlap by little more than the output warps can hold. */
static nib_status fit_tensor_memory(const gemm_problem *p, gemm_tiling *t) {
    int sums = ACCUMULATOR_COLUMNS(t->block_m, t->block_n);
    int buffer = BUFFER_COLUMNS(t->block_m, t->block_n, stage_row_bytes(t), scale_words(p, t));
    if (sums + 2 * buffer > TENSOR_COLUMNS)
        return UNSUPPORTED("the tcgen05 kernel's tile with block_m %d, block_n %d and block_k %d "
                           "needs %d columns of tensor memory, and the limit is %d",
                           t->block_m, t->block_n, t->block_k, sums + 2 * buffer, TENSOR_COLUMNS);
    int64_t wanted = 2 * (sums + buffer) <= TENSOR_COLUMNS ? sums : max_i64(sums - HELD_COLUMNS, 0);
    t->buffers = (int)min_i64(max_i64((TENSOR_COLUMNS - sums - wanted) / buffer, 2), MAX_BUFFERS);
    t->sums_shift = (int)min_i64(TENSOR_COLUMNS - sums - t->buffers * buffer, sums);
    for (t->tmem_columns = 32; t->tmem_columns < t->sums_shift + sums + t->buffers * buffer;)
        t->tmem_columns *= 2;
    return NIB_OK;
}

static nib_status complete(const gemm_problem *p, gemm_tiling *t) {
    bool wide = OPERAND_BYTES(t->operand) == 2;
    if (t->block_m % TOKEN_STEP || t->block_m > 256)
        return refuse_tile(t, "block_m is a multiple of 16, up to 256");
    if (t->block_n != PANEL_N && t->block_n != 2 * PANEL_N)
        return refuse_tile(t, "block_n is 128 or 256");
    if (t->block_k != 128 && t->block_k != 256 && (!wide || t->block_k != 64))
        return refuse_tile(t, wide ? "block_k is 64, 128 or 256" : "block_k is 128 or 256");
    t->threads = TCGEN05_THREADS;
    NIB_TRY(fit_tensor_memory(p, t));

    /* A decoder holds a unit, packed and decoded. */
    NIB_TRY(check_registers(t, packed_registers(p) + 16 + 48, DECODE_REGISTERS(scale_words(p, t))));
    t->most_ctas_per_sm = 1;
    t->piece_rows = TOKEN_STEP;
    t->split_fragments = p->options->layout == NIB_DENSE ? 0 : NO_SPLIT;

    int64_t loaded = round_up(t->block_m * stage_row_bytes(t) + stage_weight_bytes(p, t), 128);
    int scales = 512 * SCALE_TILES(t->block_m, t->block_n, scale_words(p, t));
    t->header_bytes = (int)round_up(table_bytes(p, t) + TCGEN05_BARRIER_BYTES, 1024);
    t->stage_bytes = (int)round_up(loaded + scales, 1024);
    t->staging_bytes = TCGEN05_STAGING_BYTES(format_get(p->options->out_type)->bits / 8);
    return NIB_OK;
}

static void define(const gemm_problem *p, const gemm_tiling *t, kernel_spec *spec) {
    (void)p;
    kernel_define(spec, "TMEM_COLUMNS", t->tmem_columns);
    kernel_define(spec, "SUMS_SHIFT", t->sums_shift);
    kernel_define(spec, "BUFFERS", t->buffers);
}

/* The next tile waits for shared columns: for those that are held to be read, and for any others
 * to be stored. */
static double handover(const gemm_tiling *t, double output_per_row) {
    const double reading = 0.2;
    int sums = ACCUMULATOR_COLUMNS(t->block_m, t->block_n), shared = sums - t->sums_shift;
    double stored = (double)max_i64(shared - HELD_COLUMNS, 0) / sums;
    return shared ? reading + stored * t->block_m * output_per_row : 0;
}

static double microseconds(const gemm_problem *p, const gemm_plan *plan, int64_t m) {
    const gemm_tiling *t = &plan->tiling;
    const double per_output = 4.8e-5, per_table_row = 5e-4;
    int bits = OPERAND_BITS(t->operand);
    loop_costs c = usual_costs(p, plan,
                               (loop_rates){.start = 1.9 + per_table_row * t->block_m,
                                            .tensor = bits / 16.0,
                                            .decode = bits == 16 ? 17 : 8,
                                            .stage = 0.15,
                                            .lone_decode = bits == 16 ? 1 : 2,
                                            .warp = 0.0019});
    /* It sets up every stage's barriers at once. */
    c.rates.start -= p->costs->start_per_stage * (plan->stages - 4);
    c.warps = 8;
    c.output_per_row = per_output * t->block_n + p->costs->per_output_row;
    c.stores_apart = true;
    c.restart = handover(t, c.output_per_row);
    return loop_microseconds(p, plan, m, &c);
}

/* Every stage is of use, since one is held while it is decoded, and then while it is multiplied. */
const kernel_family tcgen05_family = {
    NIB_KERNEL_TCGEN05,
    "tcgen05",
    "sm100/tcgen05.cu",
    "nibble_tcgen05",
    .needs = HAS_TENSOR_MEMORY,
    TMA_LOOP,
    .splits_in_memory = true,
    .block_m = {16, 32, 64, 96, 128, 192, 256},
    .block_n = {128, 256},
    .block_k = {64, 128, 256},
    .split_k = {1, 2, 3, 4, 6, 8},
    .route = take_main_route,
    .complete = complete,
    .define = define,
    .microseconds = microseconds,
};
