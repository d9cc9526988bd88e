/* wgmma: Hopper, many rows, with weights decoded in registers. */
#include "plan/families/shared.h"

#include "common/args.h"
#include "sm90/heights.h"

static bool scales_weight_sums(const gemm_problem *p, const gemm_tiling *t) {
    return OPERAND_BYTES(t->operand) == 1 ? p->desc->weights.group == 128 : scales_late(p, t);
}

static nib_status complete_wgmma(const gemm_problem *p, gemm_tiling *t) {
    bool bytes = OPERAND_BYTES(t->operand) == 1;
    bool x_scales = has_x_group_scales(p, t);
    bool scaled = x_scales || scales_weight_sums(p, t);
    if (t->block_m % 16 || t->block_m > 256)
        return refuse_tile(t, "block_m is a multiple of 16, up to 256");
    if (t->block_n % 64 || t->block_n > 256)
        return refuse_tile(t, "block_n is 64, 128, 192 or 256");
    if (t->block_k != 128 && (scaled || (t->block_k != 256 && (bytes || t->block_k != 64))))
        return refuse_tile(t, scaled  ? "block_k is 128 with these scales"
                              : bytes ? "block_k is 128 or 256"
                                      : "block_k is 64, 128 or 256");

    int warpgroups = t->block_n == 256 ? 2 : t->block_n / 64, tiles = t->block_n / 64 / warpgroups;
    bool widens_int4 = bytes && p->desc->weights.format == NIB_INT4;
    int operands = tiles == 1 && (bytes || t->block_k == 64) ? 16 : 32;
    int need = tiles * (t->block_m / 2 * (bytes || scaled ? 2 : 1) + packed_registers(p)) +
               operands + 16 +
               (scaled        ? 16
                : widens_int4 ? 4
                              : 0);
    need += 2 * (p->options->layout != NIB_DENSE) + 12 * (!bytes && tiles == 2 && t->block_k > 64);
    need -= bytes && p->packing.lane_blocks ? 4 : 0; /* it has half as many tables */
    divide_registers(t, warpgroups);
    t->split_fragments = t->block_n / 16;    /* a block owns whole groups of tokens */
    if (warpgroups == 1 && t->block_m > 192) /* one wgmma must fit the registers at launch */
        return refuse_tile(t, "block_m is at most 192 with this block_n");
    t->most_ctas_per_sm = warpgroups == 1 ? 2 : 1;
    NIB_TRY(check_registers(t, need, t->consumer_registers));

    int scale_barriers = has_x_group_scales(p, t) ? 8 * MAX_STAGES : 0;
    t->header_bytes = (int)round_up(
        table_bytes(p, t) + gathering_bytes(p, t) + RING_BYTES + scale_barriers, 1024);
    t->stage_bytes = (int)round_up(t->block_m * stage_row_bytes(t) + stage_weight_bytes(p, t) +
                                       (x_scales ? 4 * t->block_m : 0),
                                   1024);
    /* Output is staged for as many tokens as fit beside three stages. */
    int room = p->profile->smem_per_block - t->header_bytes - 3 * t->stage_bytes;
    int staged = (int)min_i64(t->block_m, room / staged_row_bytes(p, t) / 16 * 16);
    bool activates_each = p->options->activation != NIB_ACT_NONE && !p->desc->halves;
    bool has_registers = need + 4 <= t->consumer_registers && !activates_each; /* GELU spills */
    if (t->block_m >= 96 && 2 * staged >= t->block_m && has_registers &&
        p->options->out_type != NIB_F32 && !(p->options->adds_residual && p->desc->halves))
        t->staged_rows = staged;
    t->box_rows = p->options->layout == NIB_DENSE ? t->staged_rows : GROUPED_BOX_TOKENS;
    t->staging_bytes = t->staged_rows * staged_row_bytes(p, t);

    /* ptxas keeps half of each height's operands throughout; fitted to its counts. */
    int more_heights = (t->consumer_registers - need + 14 - operands / 2) / (operands / 2 + 2);
    bool ragged = p->options->layout != NIB_DENSE && t->staging_bytes;
    ragged &= warpgroups > 1 || bytes || t->block_k < 256; /* or ptxas serialises its wgmmas */
    t->heights = ragged ? (int)min_i64(1 + more_heights, MAX_HEIGHTS) : 1;
    return NIB_OK;
}

/* A narrow, deep layer has too few tiles for few rows, and loses little by a split with many. */
static void fix_order(const gemm_problem *p, nib_options *o) {
    bool deep = p->desc->experts == 1 && p->desc->k >= max_i64(3 * p->desc->n, 2048);
    if (!o->split_k && deep && o->cluster_n < 2)
        o->split_k = 2;
}

static void define(const gemm_problem *p, const gemm_tiling *t, kernel_spec *spec) {
    kernel_define(spec, "X_SCALED", has_x_group_scales(p, t));
    kernel_define(spec, "X_GROUP_SCALES", has_x_group_scales(p, t));
    kernel_define(spec, "HEIGHTS", t->heights);
    define_registers(t, spec);
}

static double microseconds(const gemm_problem *p, const gemm_plan *plan, int64_t m) {
    const gemm_tiling *t = &plan->tiling;
    const fitted_costs *f = p->costs;
    bool wide = OPERAND_BYTES(t->operand) == 2;
    loop_costs c = usual_costs(p, plan, wide ? FITTED_RATES(f, wgmma16) : FITTED_RATES(f, wgmma8));
    c.warps = t->threads / 32 - 4;
    c.issue = f->wgmma_issue;
    /* It reads ahead, and its warpgroups drift apart. */
    c.stages_held = f->wgmma_stages_held + f->wgmma_read_ahead_columns / t->block_k +
                    (t->block_n > 64 ? f->wgmma_drift : 0);
    if (has_x_group_scales(p, t)) {
        c.rates.tensor *= f->wgmma_token_scales;
        c.rates.fixed += f->wgmma_per_token_scale * t->block_m;
    }
    if (scales_weight_sums(p, t)) /* it waits for its sums in every stage */
        c.rates.stage += f->wgmma_weight_scales;
    if (!wide && p->desc->weights.format == NIB_INT4)
        c.rates.decode *= f->wgmma_decode_int4;
    if (t->block_m > 192)
        c.stage_factor = f->wgmma_tallest_tile;
    if (t->block_k == 64 && t->block_n == 256)
        c.rates.fixed += f->wgmma_flattest_stage;
    if (plan->stages == 2) /* it reads both at once */
        c.busy_factor = f->wgmma_two_stages;
    if (plan->split_k > 1) {
        c.output = f->wgmma_split_per_column * t->block_n +
                   f->wgmma_split_per_partial_row * t->block_m * plan->split_k;
        c.output_per_row = f->wgmma_split_per_output * t->block_n;
    } else if (t->block_n == 64) { /* no other warpgroup multiplies while this one stores */
        c.restart_per_row = f->wgmma_lone_store_per_row;
    }
    return loop_microseconds(p, plan, m, &c);
}

const kernel_family wgmma_family = {
    NIB_KERNEL_WGMMA,
    "wgmma",
    "sm90/wgmma.cu",
    "nibble_wgmma",
    WARPGROUP_LOOP,
    .late_scale_rows = 64,
    .block_m = {16, 32, 48, 64, 96, 128, 160, 176, 192, 256},
    .block_n = {64, 128, 192, 256},
    .block_k = {64, 128, 256},
    .split_k = {1, 2, 3, 4, 6, 8},
    .route = take_main_route,
    .complete = complete_wgmma,
    .useful_stages = stages_in_flight,
    .fix_order = fix_order,
    .define = define,
    .microseconds = microseconds,
};
