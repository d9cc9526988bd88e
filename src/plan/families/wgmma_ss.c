/* wgmma_ss: Hopper, many rows of FP8, with both operands in shared memory. */
#include "plan/families/shared.h"

static nib_status route(const gemm_problem *p, gemm_tiling *t) {
    const nib_weights_desc *desc = p->desc;
    NIB_TRY(take_main_route(p, t));
    bool whole_blocks = desc->halves != NIB_HALVES_SPLIT || desc->n % 128 == 0;
    if (p->packing.core_matrices && t->operand == OPERAND_E4M3 &&
        (!desc->weights.group || (desc->weights.group_rows == 128 && whole_blocks)))
        return NIB_OK;
    return UNSUPPORTED("the wgmma_ss kernel takes only fp8 x fp8 on the FP8 route, with no weight "
                       "group scales or with one to each 128 x 128 block");
}

/* The channels of one wgmma. A tile of 64 tokens is divided between two warpgroups. */
static int piece_n(const gemm_tiling *t) {
    return t->block_m == 64 ? t->block_n / 2 : (int)min_i64(t->block_n, 128);
}

/* Of four stages' scales each. Short tiles pass through stages faster than memory answers. */
static int scale_buffers(const gemm_tiling *t) {
    return t->block_m > 128 || t->block_n > 128 ? 2 : 4;
}

static nib_status complete(const gemm_problem *p, gemm_tiling *t) {
    if (t->block_m % 64 || t->block_m > 256)
        return refuse_tile(t, "block_m is 64, 128, 192 or 256");
    if (t->block_n > 256 || t->block_n & (t->block_n - 1) || piece_n(t) < 32)
        return refuse_tile(t, "block_n is 64, 128 or 256, or 32 with more than 64 rows");
    if (t->block_k != 128)
        return refuse_tile(t, "block_k is 128");
    int warpgroups = t->block_m == 192 ? 3 : 2;
    int pieces = t->block_m / 64 * (t->block_n / piece_n(t)) / warpgroups;
    divide_registers(t, warpgroups);
    t->most_ctas_per_sm = 1;
    t->piece_rows = p->desc->experts > 1 ? 64 : 0;
    NIB_TRY(check_registers(t, (pieces + 1) * piece_n(t) / 2 + 32, t->consumer_registers));
    t->split_fragments = pieces == 1 ? 8 * warpgroups : NO_SPLIT;
    t->header_bytes = (int)round_up(table_bytes(p, t) + gathering_bytes(p, t) + RING_BYTES + 16 +
                                        scale_buffers(t) * (16 + 4 * (4 * t->block_m + 16)),
                                    1024);
    t->stage_bytes = (t->block_m + t->block_n) * t->block_k;
    if (piece_n(t) >= 64 && p->options->out_type != NIB_F32) {
        t->staged_rows = t->block_m;
        t->box_rows = 16;
        t->staging_bytes = t->block_m * staged_row_bytes(p, t);
    }
    return NIB_OK;
}

static void define(const gemm_problem *p, const gemm_tiling *t, kernel_spec *spec) {
    kernel_define(spec, "PIECE_N", piece_n(t));
    kernel_define(spec, "SCALE_BUFFERS", scale_buffers(t));
    kernel_define(spec, "X_SCALED", has_x_group_scales(p, t));
    kernel_define(spec, "X_GROUP_SCALES", false); /* they do not pass through the ring */
    define_registers(t, spec);
}

static int useful_stages(const gemm_problem *p, const gemm_plan *plan, int ctas) {
    return (int)max_i64(stages_in_flight(p, plan, ctas), 6);
}

static double microseconds(const gemm_problem *p, const gemm_plan *plan, int64_t m) {
    const gemm_tiling *t = &plan->tiling;
    const fitted_costs *f = p->costs;
    loop_costs c = usual_costs(p, plan, FITTED_RATES(f, wgmma_ss));
    c.warps = t->threads / 32 - 4;
    c.issue = f->wgmma_issue;
    c.stages_held = f->wgmma_ss_stages_held;
    /* Loads take their turns in shared memory beside the tensor cores' reads. */
    c.rates.fixed +=
        f->wgmma_ss_per_token * t->block_m +
        (shares_weights(p, plan, m) ? f->wgmma_ss_per_shared_channel : f->wgmma_ss_per_channel) *
            t->block_n;
    if (t->block_m == 192)
        c.stage_factor = f->wgmma_ss_three_warpgroups;
    if (workload_of(p, t->block_m, m).rows_per_tile <= 16)
        c.busy_factor = f->wgmma_ss_few_rows;
    c.restart_per_row = f->wgmma_ss_per_staged_output * t->block_n;
    if (plan->split_k > 1)
        c.output = f->wgmma_ss_per_partial_sum * t->block_m * t->block_n;
    c.output_per_row = f->wgmma_ss_per_output * t->block_n / plan->split_k;
    return loop_microseconds(p, plan, m, &c);
}

const kernel_family wgmma_ss_family = {
    NIB_KERNEL_WGMMA_SS,
    "wgmma_ss",
    "sm90/wgmma_ss.cu",
    "nibble_wgmma_ss",
    WARPGROUP_LOOP,
    .bare_weights = true,
    .block_m = {64, 128, 192, 256},
    .block_n = {32, 64, 128, 256},
    .block_k = {128},
    .split_k = {1, 2, 4},
    .route = route,
    .complete = complete,
    .useful_stages = useful_stages,
    .define = define,
    .microseconds = microseconds,
};
