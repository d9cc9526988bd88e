/* What each kernel's tiles cost in threads, registers and shared memory. The kernels assert these
 * sizes. */
#include "plan/tiling.h"

#include "format/format.h"
#include "sm90/heights.h"

enum { SM_REGISTERS = 65536, RING_BYTES = 16 * MAX_STAGES + 32 };

nib_status refuse_tile(const gemm_tiling *t, const char *rule) {
    return nib_set_error(NIB_ERROR_UNSUPPORTED,
                         "the %s kernel has no tile with block_m %d, block_n %d and block_k %d: %s",
                         nib_kernel_name(t->kernel), t->block_m, t->block_n, t->block_k, rule);
}

nib_status check_registers(const gemm_tiling *t, int need, int limit) {
    if (need <= limit)
        return NIB_OK;
    return nib_set_error(NIB_ERROR_UNSUPPORTED,
                         "the %s kernel's tile with block_m %d and block_n %d needs %d registers "
                         "a thread, and the limit is %d",
                         nib_kernel_name(t->kernel), t->block_m, t->block_n, need, limit);
}

int table_bytes(const gemm_tiling *t) { return 16 * t->block_m + 12 * t->block_n; }

int stage_weight_bytes(const gemm_problem *p, const gemm_tiling *t) {
    return t->block_n / 16 * (t->block_k / p->packing.chunk_k) * p->packing.chunk_bytes;
}

int packed_registers(const gemm_problem *p) {
    const packed_layout *w = &p->packing;
    return w->bits + (w->scale_type ? 6 : 3) + 3 * w->zero_points + (w->small_bits ? 4 : 0);
}

/* A warp takes several weight tiles where it can, to share its loads of activations. */
static int mma_warp_tiles(const gemm_tiling *t) {
    int tiles = t->block_n / 16;
    if (t->kernel == NIB_KERNEL_PORTABLE && t->block_m == 64 && tiles % 16 == 0)
        return 4;
    return tiles % 2 == 0 ? 2 : tiles % 3 == 0 ? 3 : 1;
}

static nib_status complete_mma(const gemm_problem *p, gemm_tiling *t) {
    bool stream = t->kernel == NIB_KERNEL_STREAM, scaled = t->kernel == NIB_KERNEL_SCALED;
    int warp_k = scaled ? 128 : 64; /* the least part of a stage that a warp takes */
    if (t->block_m % 8 || t->block_m > (stream ? 32 : scaled ? 128 : 96))
        return refuse_tile(t, stream   ? "block_m is 8, 16, 24 or 32"
                              : scaled ? "block_m is a multiple of 8, up to 128"
                                       : "block_m is a multiple of 8, up to 96");
    if (t->block_n % 16 || t->block_n > 256)
        return refuse_tile(t, "block_n is a multiple of 16, up to 256");
    if (t->block_k < warp_k || t->block_k > 2048 || (t->block_k & (t->block_k - 1)))
        return refuse_tile(t, scaled ? "block_k is a power of two from 128 to 2048"
                                     : "block_k is a power of two from 64 to 2048");

    int warp_tiles = mma_warp_tiles(t), most_warps = stream ? 16 : t->block_m > 32 ? 4 : 8;
    t->warps_n = t->block_n / 16 / warp_tiles;
    t->warps_k = 1;
    while (2 * t->warps_k * t->warps_n <= most_warps && 2 * warp_k * t->warps_k <= t->block_k)
        t->warps_k *= 2;
    t->threads = 32 * (t->warps_n * t->warps_k + 4 * stream);

    /* Each of the four schedulers has a quarter of the registers. */
    int need =
        warp_tiles * (t->block_m / 2 + 8 + packed_registers(p)) + (stream   ? t->block_m / 2 + 20
                                                                   : scaled ? 72
                                                                            : 48);
    if (scaled && OPERAND_BITS(t->operand) == 8)
        need += t->block_m / 4; /* a span is four steps; fitted to the assembler's count */
    int limit = SM_REGISTERS / (int)round_up(t->threads, 128) / 8 * 8;
    NIB_TRY(check_registers(t, need, (int)min_i64(limit, 255)));
    t->most_ctas_per_sm = need <= limit / 16 * 8 ? 2 : 1;

    t->header_bytes = (int)round_up(table_bytes(t) + (stream ? RING_BYTES : 4 * t->block_m), 128);
    t->stage_bytes = (int)round_up(
        stage_weight_bytes(p, t) + t->block_m * (stage_row_bytes(t) + 16) + token_scale_bytes(p, t),
        128);
    if (stream || t->warps_k > 1)
        t->partial_bytes = 4 * t->warps_k * t->block_m * t->block_n;
    return NIB_OK;
}

static nib_status complete_wgmma(const gemm_problem *p, gemm_tiling *t) {
    bool bytes = OPERAND_BYTES(t->operand) == 1;
    bool x_scales = has_x_group_scales(p, t);
    bool scaled = x_scales || (bytes && p->desc->weights.group == 128);
    if (t->block_m % 16 || t->block_m > 256)
        return refuse_tile(t, "block_m is a multiple of 16, up to 256");
    if (t->block_n % 64 || t->block_n > 256)
        return refuse_tile(t, "block_n is 64, 128, 192 or 256");
    if (t->block_k != 128 && (scaled || (t->block_k != 256 && (bytes || t->block_k != 64))))
        return refuse_tile(t, scaled  ? "block_k is 128 with these scales"
                              : bytes ? "block_k is 128 or 256"
                                      : "block_k is 64, 128 or 256");

    /* The warpgroups that multiply take the registers that the one that copies gives up. */
    int warpgroups = t->block_n == 256 ? 2 : t->block_n / 64, tiles = t->block_n / 64 / warpgroups;
    bool widens_int4 = bytes && p->desc->weights.format == NIB_INT4;
    int operands = tiles == 1 && (bytes || t->block_k == 64) ? 16 : 32;
    int need = tiles * (t->block_m / 2 * (bytes ? 2 : 1) + packed_registers(p)) + operands + 16 +
               (scaled        ? 16
                : widens_int4 ? 4
                              : 0);
    need += 2 * (p->options->layout != NIB_DENSE) + 12 * (!bytes && tiles == 2 && t->block_k > 64);
    need -= bytes && p->packing.lane_blocks ? 4 : 0; /* it has half as many tables */
    t->threads = 128 * (warpgroups + 1);
    if (warpgroups == 1 && t->block_m > 192) /* one wgmma must fit the registers at launch */
        return refuse_tile(t, "block_m is at most 192 with this block_n");
    t->most_ctas_per_sm = warpgroups == 1 ? 2 : 1;
    t->producer_registers = warpgroups == 3 ? 32 : 40;
    t->consumer_registers = warpgroups == 1 ? 216 : warpgroups == 2 ? 232 : 160;
    NIB_TRY(check_registers(t, need, t->consumer_registers));

    int scale_barriers = has_x_group_scales(p, t) ? 8 * MAX_STAGES : 0;
    t->header_bytes = (int)round_up(table_bytes(t) + RING_BYTES + scale_barriers, 1024);
    t->stage_bytes = (int)round_up(t->block_m * stage_row_bytes(t) + stage_weight_bytes(p, t) +
                                       (x_scales ? 4 * t->block_m : 0),
                                   1024);
    /* Output is staged for as many tokens as fit beside three stages. */
    int room = p->profile->smem_per_block - t->header_bytes - 3 * t->stage_bytes;
    int staged = (int)min_i64(t->block_m, room / staged_row_bytes(p, t) / 16 * 16);
    bool activates_each = p->options->activation != NIB_ACT_NONE && !p->desc->halves;
    bool has_registers = need + 4 <= t->consumer_registers && !activates_each; /* GELU spills */
    if (t->block_m >= 96 && 2 * staged >= t->block_m && has_registers &&
        p->options->out_type != NIB_F32)
        t->staging_bytes = staged * staged_row_bytes(p, t);

    /* The assembler keeps half of each height's operands throughout; fitted to its counts. */
    int more_heights = (t->consumer_registers - need + 14 - operands / 2) / (operands / 2 + 2);
    bool ragged = p->options->layout != NIB_DENSE && t->staging_bytes;
    t->heights = ragged ? (int)min_i64(1 + more_heights, MAX_HEIGHTS) : 1;
    return NIB_OK;
}

nib_status tiling_complete(const gemm_problem *problem, gemm_tiling *tiling) {
    if (tiling->kernel == NIB_KERNEL_GENERAL) {
        if (tiling->block_m != 8 || tiling->block_n != 64 || tiling->block_k != 64)
            return refuse_tile(tiling, "it has only block_m 8, block_n 64 and block_k 64");
        tiling->threads = 128;
        tiling->most_ctas_per_sm = 2;
        return NIB_OK;
    }
    if (is_dot(tiling->kernel))
        return complete_dot(problem, tiling);
    if (tiling->block_k % problem->packing.chunk_k)
        return refuse_tile(tiling, problem->packing.chunk_k == 64
                                       ? "block_k is a multiple of 64"
                                       : "block_k is a multiple of 128 with these scales");
    if (tiling->kernel == NIB_KERNEL_TCGEN05)
        return complete_tcgen05(problem, tiling);
    return tiling->kernel == NIB_KERNEL_WGMMA ? complete_wgmma(problem, tiling)
                                              : complete_mma(problem, tiling);
}

prepared_form prepared_form_of(const gemm_problem *problem, const gemm_tiling *tiling) {
    bool tensor_cores = tiling->kernel != NIB_KERNEL_GENERAL;
    return (prepared_form){
        .operand = tiling->operand,
        .quad_order = tensor_cores && OPERAND_BYTES(problem->packing.placement) == 1 &&
                      OPERAND_BYTES(tiling->operand) == 2,
        .block_order = problem->packing.lane_blocks && OPERAND_BYTES(tiling->operand) == 1,
        .column_order = tensor_cores && problem->packing.column_order_offset != 0,
        .standard = OPERAND_IS_SCALED(tiling->operand) || is_dot(tiling->kernel),
    };
}

bool needs_input_pass(const gemm_problem *problem, const gemm_tiling *tiling) {
    nib_format acts = problem->desc->acts.format;
    bool native = format_is_float(acts) ||
                  (OPERAND_BYTES(tiling->operand) == 1 && (acts == NIB_FP8 || acts == NIB_INT8));
    if (prepared_form_of(problem, tiling).standard)
        return false;
    if (tiling->kernel == NIB_KERNEL_GENERAL)
        return !native;
    return !native || problem->desc->k % 32 != 0 || prepared_form_of(problem, tiling).column_order;
}

bool has_x_group_scales(const gemm_problem *problem, const gemm_tiling *tiling) {
    return OPERAND_BYTES(tiling->operand) == 1 && problem->desc->acts.group == 128;
}

bool has_wide_rows(const gemm_problem *problem, const gemm_tiling *tiling) {
    const nib_encoding *acts = &problem->desc->acts;
    bool wide_scales = acts->format == NIB_Q8_1 || (acts->group != 0 && acts->format != NIB_NVFP4);
    return tiling->operand == OPERAND_F16 && wide_scales;
}
