/* dot and dot_tiled: integer dot products on Q8_1 activations. */
#include "plan/families/shared.h"

#include <math.h>

enum { TOKEN_RUN_BYTES = 48, MOST_OWN_TOKENS = 16 };

static bool is_power_of_two(int value) { return value > 0 && (value & (value - 1)) == 0; }

static bool uses_vmad(const gemm_problem *p) {
    return !(p->profile->has & HAS_DP4A) || p->options->vmad;
}

/* Of a stage: each is two weight rows by 64 columns, for up to 16 tokens. */
static int64_t shares_of(const gemm_tiling *t) {
    return ceil_div(t->block_m, MOST_OWN_TOKENS) * (t->block_n / 2) * (t->block_k / 64);
}

static nib_status route(const gemm_problem *p, gemm_tiling *t) {
    t->operand = p->packing.placement;
    if (p->desc->acts.format != NIB_Q8_1)
        return UNSUPPORTED("the %s kernel takes q8_1 activations, not %s", t->family->name,
                           format_get(p->desc->acts.format)->name);
    if (p->packing.column_order_offset)
        return UNSUPPORTED("the %s kernel cannot take a column order, which splits q8_1's blocks",
                           t->family->name);
    return NIB_OK;
}

static nib_status complete(const gemm_problem *p, gemm_tiling *t) {
    bool tiled = t->family == &dot_tiled_family;
    if (tiled ? !is_power_of_two(t->block_m) || t->block_m < 16 || t->block_m > 128
              : t->block_m != 8)
        return refuse_tile(t, tiled ? "block_m is 16, 32, 64 or 128" : "block_m is 8");
    if (!is_power_of_two(t->block_n) || t->block_n < 16 || t->block_n > 256)
        return refuse_tile(t, "block_n is a power of two from 16 to 256");
    if (!is_power_of_two(t->block_k) || t->block_k < 64 || t->block_k > 1024)
        return refuse_tile(t, "block_k is a power of two from 64 to 1024");
    if (shares_of(t) != 128 && shares_of(t) != 256)
        return refuse_tile(t, tiled ? "their product is 2^18 or 2^19"
                                    : "block_n times block_k is 16384 or 32768");

    /* Two shares to a thread halve its loads of activations, which VMAD is too slow to notice.
     * Bytes, grids and groups of 16 would spill. */
    bool two = tiled && shares_of(t) == 256 && t->block_n > 16 && !uses_vmad(p) &&
               p->packing.bits < 8 && p->packing.group != 16 && !p->packing.grid_bytes;
    t->threads = two ? 128 : (int)shares_of(t);
    t->warps_k = t->block_k / 64;
    t->most_ctas_per_sm = (two ? 384 : 512) / t->threads;
    t->header_bytes = (int)round_up(table_bytes(p, t) + 8 * t->block_m, 128);
    t->stage_bytes = t->block_m * t->block_k / 32 * TOKEN_RUN_BYTES;
    t->partial_bytes = 64 * t->threads;
    return NIB_OK;
}

/* Instructions that one thread issues for a stage. */
static double stage_instructions(const gemm_problem *p, const gemm_tiling *t, double tokens) {
    const format_info *format = format_get(p->desc->weights.format);
    bool by_table = format->element == ELEMENT_E2M1 || format->gguf.codebook;
    double shares = (double)shares_of(t) / t->threads, dot = uses_vmad(p) ? 4 : 1;
    double decode = 32 * (by_table ? 4.5 : p->packing.bits == 8 ? 0 : 1.5) + 40;
    double scaling = format->gguf.minimum || p->packing.group == 16 ? 24 : 12;
    double loads = 6 * 4; /* as the load units are a quarter as many */
    double staging = ceil(tokens * t->block_k / 32 / t->threads) * (60 + 8 * dot);
    double batch = t->family == &dot_family ? 1 : 4;
    double own_tokens =
        batch * ceil(tokens / batch) / (double)ceil_div(t->block_m, MOST_OWN_TOKENS);
    return shares * decode + own_tokens * (shares * (32 * dot + scaling) + loads) + staging + 20;
}

/* From instruction counts and nominal rates. Nothing here was fitted. */
static double microseconds(const gemm_problem *p, const gemm_plan *plan, int64_t m) {
    const double clocks = 1500, latency = 0.5, start = 4; /* per microsecond; microseconds */
    const double l2_bytes_per_clock = 20;                 /* to one multiprocessor */
    const gemm_tiling *t = &plan->tiling;
    workload w = workload_of(p, t->block_m, m);
    double row_tiles = w.row_tiles, tokens = w.rows_per_tile, lanes = p->profile->lanes;
    double blocks = row_tiles * (double)ceil_div(p->desc->n, t->block_n);
    double tiles = ceil(blocks / p->profile->multiprocessors);
    double steps = (double)ceil_div(p->desc->k, t->block_k);
    double instructions = stage_instructions(p, t, tokens);

    double ends = t->family == &dot_family ? 400 : 700; /* instructions of a tile's own */
    double issue = tiles * (steps * instructions + ends) * t->threads / lanes / clocks;
    double waiting =
        ceil(tiles / plan->ctas_per_sm) * (steps * (latency + 2 * instructions / clocks) + latency);
    /* A band of eight row tiles shares each read of the weights. */
    double reads = fmax(fmin(row_tiles, p->desc->experts), row_tiles / 8);
    double memory =
        reads * (double)p->packing.slice_bytes / (0.8e-6 * p->profile->bytes_per_second);
    double loads = tiles * steps * t->block_k * (t->block_n * p->packing.bits / 8.0 + tokens) /
                   (l2_bytes_per_clock * clocks);
    return setup_time(p, plan, m) + start +
           cbrt(pow(issue, 3) + pow(waiting, 3) + pow(memory, 3) + pow(loads, 3));
}

static void fix_order(const gemm_problem *p, nib_options *o) {
    (void)p;
    o->block_k = o->block_k ? o->block_k : 256;
}

static void define(const gemm_problem *p, const gemm_tiling *t, kernel_spec *spec) {
    (void)t;
    kernel_define(spec, "FORCE_VMAD", p->options->vmad);
}

#define DOT_LOOP                                                                                   \
    "sm60/dot.cu", "nibble_dot", .fallback = true, .multiplier = BY_DOT_PRODUCTS,                  \
                                 .grid = GRID_BANDED, .least_stages = 2, .most_stages = 2,         \
                                 .route = route, .complete = complete, .fix_order = fix_order,     \
                                 .define = define, .microseconds = microseconds

const kernel_family dot_family = {NIB_KERNEL_DOT,
                                  "dot",
                                  DOT_LOOP,
                                  .block_m = {8},
                                  .block_n = {16, 32, 64},
                                  .block_k = {256, 512, 1024}};
const kernel_family dot_tiled_family = {NIB_KERNEL_DOT_TILED,
                                        "dot_tiled",
                                        DOT_LOOP,
                                        .block_m = {16, 32, 64},
                                        .block_n = {32, 64, 128, 256},
                                        .block_k = {64, 128, 256}};
