/* The families whose warps share a tile as kernels/mma/warp_tile.cuh says. */
#include "plan/families/shared.h"

#include "sm100/budget.h"

#include <math.h>

/* What tells their tiles apart. */
typedef struct warp_rules {
    int most_m, least_k; /* the latter is the least part of a stage that a warp takes */
    int warp_tiles;      /* of weights, if not the usual number */
    int most_warps, copying_warps;
    int other_registers, header_bytes;
    int registers_per_row; /* that a thread looks up in a grouped layout, past its fourth */
} warp_rules;

static int token_scale_bytes(const gemm_problem *p, const gemm_tiling *t) {
    if (has_x_group_scales(p, t))
        return 4 * t->block_m * (t->block_k / 128);
    return 512 * SCALE_TILES(t->block_m, 0, scale_words(p, t));
}

/* For a thread's copies in kernels/mma/stage_loader.cuh. With no cp.async it holds them all. */
static int copy_registers(const gemm_problem *p, const gemm_tiling *t, warp_rules rules) {
    int64_t row_pieces = stage_row_bytes(t) / 16, row_threads = min_i64(row_pieces, 32);
    int64_t rows = ceil_div(t->block_m, t->threads / row_threads);
    int64_t copies =
        ceil_div(stage_weight_bytes(p, t) / 16, t->threads) + rows * (row_pieces / row_threads);
    int64_t held = p->profile->has & HAS_CP_ASYNC ? 0 : 4 * copies;
    int64_t looked_up = p->options->layout == NIB_DENSE ? 0 : max_i64(rows - 4, 0);
    return (int)(held + looked_up * rules.registers_per_row);
}

/* A warp takes several weight tiles where it can, to share its loads of activations. */
static nib_status share_tile(const gemm_problem *p, gemm_tiling *t, warp_rules rules) {
    char rule[64];
    if (t->block_m % 8 || t->block_m > rules.most_m) {
        snprintf(rule, sizeof rule, "block_m is a multiple of 8, up to %d", rules.most_m);
        return refuse_tile(t, rule);
    }
    if (t->block_n % 16 || t->block_n > 256)
        return refuse_tile(t, "block_n is a multiple of 16, up to 256");
    if (t->block_k < rules.least_k || t->block_k > 2048 || (t->block_k & (t->block_k - 1))) {
        snprintf(rule, sizeof rule, "block_k is a power of two from %d to 2048", rules.least_k);
        return refuse_tile(t, rule);
    }

    int tiles = t->block_n / 16, usual = tiles % 2 == 0 ? 2 : tiles % 3 == 0 ? 3 : 1;
    int warp_tiles = rules.warp_tiles ? rules.warp_tiles : usual;
    t->warps_n = tiles / warp_tiles;
    t->warps_k = 1;
    while (2 * t->warps_k * t->warps_n <= rules.most_warps &&
           2 * rules.least_k * t->warps_k <= t->block_k)
        t->warps_k *= 2;
    t->threads = 32 * (t->warps_n * t->warps_k + rules.copying_warps);

    /* Each of the four schedulers has a quarter of the registers. */
    int sums = t->block_m / 2 * (1 + scales_late(p, t));
    int need = warp_tiles * (sums + 8 + packed_registers(p)) + rules.other_registers +
               copy_registers(p, t, rules);
    int limit = SM_REGISTERS / (int)round_up(t->threads, 128) / 8 * 8;
    NIB_TRY(check_registers(t, need, (int)min_i64(limit, 255)));
    t->most_ctas_per_sm = need <= limit / 16 * 8 ? 2 : 1;

    t->header_bytes = (int)round_up(table_bytes(p, t) + rules.header_bytes, 128);
    t->stage_bytes = (int)round_up(
        stage_weight_bytes(p, t) + t->block_m * (stage_row_bytes(t) + 16) + token_scale_bytes(p, t),
        128);
    if (rules.copying_warps || t->warps_k > 1)
        t->partial_bytes = 4 * t->warps_k * t->block_m * t->block_n;
    return NIB_OK;
}

static void define_warps(const gemm_problem *p, const gemm_tiling *t, kernel_spec *spec) {
    (void)p;
    kernel_define(spec, "WARPS_N", t->warps_n);
    kernel_define(spec, "WARPS_K", t->warps_k);
}

/* ---- stream: few rows, through a ring of bulk copies ---- */

/* Whether tiles of 8 rows multiply Q8_1 blocks as integers; see sm90/q8_1_tile.cuh. */
static bool streams_blocks(const gemm_problem *p) {
    return p->desc->acts.format == NIB_Q8_1 && !p->options->batch_invariant &&
           format_get(p->desc->weights.format)->element != ELEMENT_INT;
}

static nib_status share_stream(const gemm_problem *p, gemm_tiling *t, warp_rules rules) {
    if (ceil_div(p->desc->n, t->block_n) > MAX_GRID_Y)
        return UNSUPPORTED("N needs more than the stream kernel's %d tiles", MAX_GRID_Y);
    rules.most_warps = 16;
    rules.copying_warps = 4;
    rules.header_bytes = RING_BYTES;
    return share_tile(p, t, rules);
}

static nib_status complete_stream(const gemm_problem *p, gemm_tiling *t) {
    NIB_TRY(share_stream(p, t, (warp_rules){32, 64, .other_registers = t->block_m / 2 + 20}));
    if (t->block_m == 8 && streams_blocks(p)) /* stream_blocks_family has those */
        return refuse_tile(t, "with q8_1 activations and block_m 8, block_k is at least 128");
    return NIB_OK;
}

static int stream_stages(const gemm_problem *p, const gemm_plan *plan, int ctas) {
    int64_t all = max_i64(2, ceil_div(plan->k_per_split, plan->tiling.block_k));
    return (int)min_i64(stages_in_flight(p, plan, ctas), all);
}

static void fix_stream_order(const gemm_problem *p, nib_options *o) {
    (void)p;
    o->block_n = o->block_n ? o->block_n : 64;
    o->block_k = o->block_k ? o->block_k : 256;
}

static loop_costs stream_costs(const gemm_problem *p, const gemm_plan *plan) {
    const gemm_tiling *t = &plan->tiling;
    const fitted_costs *f = p->costs;
    loop_costs c = usual_costs(p, plan, FITTED_RATES(f, stream));
    c.issue = f->stream_issue;
    c.issue_per_row_pair = f->stream_issue_per_column * t->block_k;
    c.output = f->stream_per_partial_sum * t->block_m * t->warps_k * t->block_n;
    c.output_per_row = f->stream_per_output * t->block_n;
    c.restart += f->stream_next_block - f->next_block;
    c.crowding = f->stream_crowding;
    c.drain = f->stream_drain;
    return c;
}

/* Real routing is uneven, and an expert that outgrows so short a tile is read again. */
static double stream_microseconds(const gemm_problem *p, const gemm_plan *plan, int64_t m) {
    loop_costs c = stream_costs(p, plan);
    int rows = plan->tiling.block_m;
    if (p->desc->experts > 1)
        c.busy_factor +=
            p->costs->uneven_routing * (workload_of(p, rows, m).rows_per_tile - 1) / rows;
    return loop_microseconds(p, plan, m, &c);
}

#define STREAM_LOOP                                                                                \
    NIB_KERNEL_STREAM, "stream", "sm90/stream.cu", "nibble_stream",                                \
        .needs = HAS_CLUSTERS, .grid = GRID_ROWS_BY_COLUMNS, .claims_sm = true,                    \
        .split_k = {1, 2, 3, 4}, .most_split_k = MAX_SPLIT, .least_stages = 2,                     \
        .most_stages = MAX_STAGES, .useful_stages = stream_stages, .define = define_warps

const kernel_family stream_family = {
    STREAM_LOOP,
    .late_scale_rows = 16,
    .block_m = {8, 16, 32},
    .block_n = {16, 32, 64, 96, 128, 192, 224},
    .block_k = {256, 512},
    .route = take_wide_route,
    .complete = complete_stream,
    .fix_order = fix_stream_order,
    .microseconds = stream_microseconds,
};

/* It holds the same ranges as the 16-bit route. */
static nib_status route_blocks(const gemm_problem *p, gemm_tiling *t) {
    NIB_TRY(take_wide_route(p, t));
    t->operand = OPERAND_S8;
    return streams_blocks(p) ? NIB_OK : UNSUPPORTED("this pair has no int8 route");
}

/* A warp has one weight tile. The registers are fitted to ptxas's count. */
static nib_status complete_blocks(const gemm_problem *p, gemm_tiling *t) {
    bool more_scales = p->packing.small_bits || format_get(p->desc->weights.format)->gguf.minimum;
    int registers = (more_scales ? 84 : 68) - packed_registers(p);
    NIB_TRY(share_stream(p, t, (warp_rules){8, 128, 1, .other_registers = registers}));
    t->stage_bytes += (int)round_up(t->block_k, 128); /* for the blocks' headers */
    return NIB_OK;
}

/* What it costs to make a weight's code a byte. */
static double code_cost(const fitted_costs *f, const format_info *w) {
    if (w->gguf.grid.kind)
        return f->blocks_grid;
    if (w->element == ELEMENT_E2M1 || w->gguf.codebook == CODEBOOK_IQ4 || w->gguf.has_trits)
        return f->blocks_table;
    return w->bits == 8 ? 0 : f->blocks_plane * __builtin_popcount((unsigned)w->bits);
}

/* Its loop takes one, two or four pairs of tokens. */
static double blocks_microseconds(const gemm_problem *p, const gemm_plan *plan, int64_t m) {
    const gemm_tiling *t = &plan->tiling;
    const fitted_costs *f = p->costs;
    const format_info *w = format_get(p->desc->weights.format);
    double rows = workload_of(p, t->block_m, m).rows_per_tile;
    double pairs = rows <= 2 ? 1 : rows <= 4 ? 2 : 4;
    double pair = w->gguf.minimum ? f->blocks_pair_with_minima : f->blocks_pair;
    double scales = p->packing.small_bits ? f->blocks_small_scales : 0;
    loop_costs c = stream_costs(p, plan);
    c.rates.tensor = 0;
    c.rates.decode = code_cost(f, w) + (p->packing.group == 16 ? 2 : 1) * (scales + pairs * pair);
    c.rates.warp = f->blocks_warp;
    c.drain = f->blocks_drain;
    if (c.warps > 4) /* the four schedulers share them unevenly */
        c.stage_factor = 1 + f->blocks_imbalance * ((double)round_up(c.warps, 4) / c.warps - 1);
    return loop_microseconds(p, plan, m, &c);
}

const kernel_family stream_blocks_family = {
    STREAM_LOOP,
    .block_m = {8},
    .block_n = {16, 32, 48, 64, 96, 112, 128, 192, 224},
    .block_k = {256, 512, 1024},
    .route = route_blocks,
    .complete = complete_blocks,
    .microseconds = blocks_microseconds,
};

/* ---- portable, scaled and fma: every thread helps to fill a pipeline. ---- */

static warp_rules pipeline_rules(const gemm_tiling *t, int most_m, int least_k, int registers) {
    return (warp_rules){most_m, least_k, .most_warps = t->block_m > 32 ? 4 : 8,
                        .other_registers = registers, .header_bytes = 4 * t->block_m};
}

static void define_pipeline(const gemm_problem *p, const gemm_tiling *t, kernel_spec *spec) {
    define_warps(p, t, spec);
    kernel_define(spec, "ASYNC_COPIES", (p->profile->has & HAS_CP_ASYNC) != 0);
    kernel_define(spec, "X_GROUP_SCALES", has_x_group_scales(p, t));
}

/* A ring gains nothing beyond the least shared memory that a GPU with cp.async has, nor a tall
 * tile's beyond three stages. */
static int pipeline_stages(const gemm_problem *p, const gemm_plan *plan, int ctas) {
    const gemm_tiling *t = &plan->tiling;
    int room = profile_of(NIB_SM86)->smem_per_block - t->header_bytes;
    (void)ctas;
    if (!(p->profile->has & HAS_CP_ASYNC))
        return 2;
    return (int)min_i64(t->block_m >= 64 ? 3 : 4, room / t->stage_bytes);
}

#define PIPELINE_LOOP                                                                              \
    .grid = GRID_BANDED, .compiles_stages = true, .splits_in_memory = true,                        \
    .split_k = {1, 2, 4, 8}, .most_split_k = MAX_SPLIT, .least_stages = 2,                         \
    .most_stages = MAX_STAGES, .useful_stages = pipeline_stages, .define = define_pipeline

/* Partial sums for every row that an expert might have would take too much memory. */
static nib_status share_pipeline(const gemm_problem *p, gemm_tiling *t, warp_rules rules) {
    t->split_fragments = p->options->layout == NIB_DENSE ? 0 : NO_SPLIT;
    return share_tile(p, t, rules);
}

/* MXFP4's scales can be folded into FP8, and its packing for the scaled kernel serves for that. */
static nib_status route_portable(const gemm_problem *p, gemm_tiling *t) {
    int main = p->packing.placement;
    if (sums_in_integers(p->desc))
        return take_main_route(p, t);
    if (main == OPERAND_MXFP8 && p->desc->weights.format == NIB_MXFP4)
        main = OPERAND_E4M3;
    bool fp8 = OPERAND_IS_FP8(main) && p->profile->has & HAS_FP8_MMA && !p->options->exact &&
               p->options->range <= operand_range(p->desc, main);
    return fp8 ? take_route(p, t, main) : take_wide_route(p, t);
}

/* A warp holds 128 columns of decoded weights. The registers are fitted to ptxas's count. */
static nib_status complete_fp8(const gemm_problem *p, gemm_tiling *t) {
    warp_rules rules = pipeline_rules(t, 128, 128, p->profile->has & HAS_WGMMA ? 112 : 80);
    rules.registers_per_row = t->block_m > 64 ? 4 : 0;
    return share_pipeline(p, t, rules);
}

/* A tile of 64 or 96 tokens has the registers for wider warps, of which there are then four. */
static nib_status complete_portable(const gemm_problem *p, gemm_tiling *t) {
    if (OPERAND_IS_FP8(t->operand))
        return complete_fp8(p, t);
    /* Fitted to ptxas's count. It keeps more loads in flight for a tall tile, and most of all on
     * GPUs with tensor memory. */
    int registers = t->block_m > 96 ? 82 : t->block_m > 64 ? 56 : 52;
    if (t->block_m >= 64 && p->profile->has & HAS_TENSOR_MEMORY)
        registers += 56;
    bool holds_stage = t->block_m >= 64 && !(p->profile->has & HAS_CP_ASYNC);
    if (holds_stage || (t->block_m > 64 && t->block_k > 128))
        registers += 28;
    if (t->block_m > 96 && t->block_n < 128)
        return refuse_tile(t, "above 96 rows, block_n is at least 128");
    warp_rules rules = pipeline_rules(t, 128, 64, registers);
    rules.registers_per_row = t->block_m > 96 || holds_stage ? 8 : t->block_m > 64 ? 4 : 0;
    if ((t->block_n == 192 && (t->block_m == 64 || t->block_m == 96)) ||
        (t->block_n == 256 && t->block_m == 64))
        rules.warp_tiles = t->block_n / 64;
    return share_pipeline(p, t, rules);
}

/* `tensor` is the time of its products, over that of 16-bit ones. */
static loop_costs pipeline_costs(const gemm_problem *p, const gemm_plan *plan, double tensor) {
    const gemm_tiling *t = &plan->tiling;
    const fitted_costs *f = p->costs;
    loop_costs c = usual_costs(p, plan, FITTED_RATES(f, portable));
    c.rates.tensor *= tensor;
    c.rates.fixed += f->portable_per_load * t->stage_bytes + f->portable_per_tile_token *
                                                                 t->warps_n * t->block_m *
                                                                 stage_row_bytes(t) / 128;
    if (c.warps > 4) /* each of the four schedulers has tensor cores of its own */
        c.stage_factor = (double)round_up(c.warps, 4) / c.warps;
    c.stages_held = f->portable_stages_held;
    c.output = f->portable_per_partial_sum * t->block_m * (t->warps_k - 1) * t->block_n;
    c.output_per_row = f->portable_per_output * t->block_n;
    c.restart = f->portable_next_block;
    c.crowding = f->portable_crowding;
    return c;
}

static double portable_microseconds(const gemm_problem *p, const gemm_plan *plan, int64_t m) {
    const gemm_tiling *t = &plan->tiling;
    const fitted_costs *f = p->costs;
    loop_costs c = pipeline_costs(
        p, plan, t->operand == OPERAND_S8 ? f->portable_int8 : OPERAND_BITS(t->operand) / 16.0);
    if (decodes_plain_int4(p->desc, t->operand))
        c.rates.decode *= f->portable_plain_int4;
    if (t->block_k < p->packing.chunk_k)
        c.stage_factor *= f->portable_half_chunks;
    if (t->block_m >= 32 && !OPERAND_IS_FP8(t->operand)) { /* see kernels/mma/carried_tile.cuh */
        c.rates.stage = f->portable_carried_stage;
        c.rates.lone_decode = f->portable_carried_lone_decode;
        c.stages_held = f->portable_carried_stages_held;
    }
    return loop_microseconds(p, plan, m, &c);
}

const kernel_family portable_family = {
    NIB_KERNEL_PORTABLE,
    "portable",
    "sm80/portable.cu",
    "nibble_portable",
    .needs = HAS_F16_MMA,
    .fallback = true,
    PIPELINE_LOOP,
    .halves_chunks = true,
    .block_m = {8, 16, 32, 64, 96, 128},
    .block_n = {32, 64, 128, 192, 256},
    .block_k = {64, 128, 256, 512},
    .route = route_portable,
    .complete = complete_portable,
    .microseconds = portable_microseconds,
};

static nib_status route_scaled(const gemm_problem *p, gemm_tiling *t) {
    NIB_TRY(take_main_route(p, t));
    if (OPERAND_IS_SCALED(t->operand))
        return NIB_OK;
    return UNSUPPORTED("the scaled kernel cannot be used on %s: it takes only block-scaled pairs, "
                       "with K a multiple of 32 and a range up to 60",
                       p->profile->name);
}

/* With 8-bit operands a span is four steps; the registers are fitted to ptxas's count. */
static nib_status complete_scaled(const gemm_problem *p, gemm_tiling *t) {
    int registers = 72 + (OPERAND_BITS(t->operand) == 8 ? t->block_m / 4 : 0);
    return share_pipeline(p, t, pipeline_rules(t, 128, 128, registers));
}

/* GeForce cards add 16-bit products at half rate, and block-scaled ones at the full rate. */
static double scaled_microseconds(const gemm_problem *p, const gemm_plan *plan, int64_t m) {
    loop_costs c = pipeline_costs(p, plan, OPERAND_BITS(plan->tiling.operand) / 32.0);
    return loop_microseconds(p, plan, m, &c);
}

const kernel_family scaled_family = {
    NIB_KERNEL_SCALED,
    "scaled",
    "sm120/scaled.cu",
    "nibble_scaled",
    .needs = HAS_SCALED_MMA,
    PIPELINE_LOOP,
    .block_m = {8, 16, 32, 64, 128},
    .block_n = {32, 64, 128, 256},
    .block_k = {128, 256, 1024},
    .route = route_scaled,
    .complete = complete_scaled,
    .microseconds = scaled_microseconds,
};

static nib_status route_fma(const gemm_problem *p, gemm_tiling *t) {
    return take_route(p, t, OPERAND_F32);
}

/* A lane has four times the sums that a tensor core would leave it, for each of two tiles. */
static nib_status complete_fma(const gemm_problem *p, gemm_tiling *t) {
    if (t->block_n % 32)
        return refuse_tile(t, "block_n is a multiple of 32");
    int registers = 3 * t->block_m + (p->options->layout == NIB_DENSE ? 58 : 66);
    return share_pipeline(p, t, pipeline_rules(t, 32, 64, registers));
}

/* From instruction counts and nominal rates. The same lanes decode and multiply, in turn. */
static double fma_microseconds(const gemm_problem *p, const gemm_plan *plan, int64_t m) {
    const double per_weight = 5, per_product = 1.15; /* instructions */
    const profile *gpu = p->profile;
    double rate = gpu->lanes * gpu->clock_hz, live = 1; /* of a multiprocessor */
    if (plan->tiling.block_m == 8)
        live = exp2(ceil(log2(workload_of(p, 8, m).rows_per_tile))) / 8;
    loop_costs c = pipeline_costs(
        p, plan, live * per_product * profile_flops(gpu) / (2 * rate * gpu->multiprocessors));
    c.rates.decode = per_weight * 1e12 / rate;
    c.rates.clash = 2;
    return loop_microseconds(p, plan, m, &c);
}

const kernel_family fma_family = {
    NIB_KERNEL_FMA,
    "fma",
    "fma/fma.cu",
    "nibble_fma",
    .fallback = true,
    .multiplier = BY_MULTIPLY_ADDS,
    PIPELINE_LOOP,
    .halves_chunks = true,
    .block_m = {8, 16, 32},
    .block_n = {32, 64, 128, 256},
    .block_k = {64, 128, 256},
    .route = route_fma,
    .complete = complete_fma,
    .microseconds = fma_microseconds,
};
