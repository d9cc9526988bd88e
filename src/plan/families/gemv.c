/* gemv: Hopper, a few routed rows, each a matrix-vector product of its own. */
#include "plan/families/gemv.h"

#include "gemv/args.h"
#include "plan/families/shared.h"
#include "plan/specs.h"

#include <math.h>

enum { STEP_K = 128 };

static nib_status route(const gemm_problem *p, gemm_tiling *t) {
    NIB_TRY((p->packing.core_matrices ? take_main_route : take_wide_route)(p, t));
    if (p->options->layout != NIB_INDEXED || p->options->batch_invariant)
        return UNSUPPORTED(
            "the gemv kernel takes only the indexed layout, without batch_invariant");
    if (p->packing.column_order_offset || has_wide_rows(p, t) ||
        format_is_gguf(p->desc->weights.format))
        return UNSUPPORTED(
            "the gemv kernel takes no GGUF type, no column order, and no activations "
            "with block scales on the f16 route");
    return NIB_OK;
}

static int64_t row_bytes(const gemm_problem *p, const gemm_tiling *t) {
    return ceil_div(p->desc->k, STEP_K) * (2 * STEP_K + 16 * has_x_group_scales(p, t));
}

/* That share `slots` slots, so that none has too many runs. */
static int64_t least_blocks(const gemm_problem *p, int64_t slots) {
    return slots * ceil_div(p->packing.tiles, GEMV_RUNS);
}

static nib_status complete(const gemm_problem *p, gemm_tiling *t) {
    if (t->block_m != 1 || t->block_n != 16 || t->block_k != STEP_K)
        return refuse_tile(t, "it has only block_m 1, block_n 16 and block_k 128");
    if (p->packing.tiles > MAX_GRID_Y || row_bytes(p, t) > p->profile->smem_per_block)
        return UNSUPPORTED("N or K is too large for the gemv kernel");
    t->threads = 32 * GEMV_WARPS;
    t->most_ctas_per_sm = 1;
    t->header_bytes = GEMV_HEADER_BYTES;
    t->stage_bytes = GEMV_WARPS * stage_weight_bytes(p, t);
    t->staging_bytes = (int)row_bytes(p, t);
    return NIB_OK;
}

static int useful_stages(const gemm_problem *p, const gemm_plan *plan, int ctas) {
    (void)p, (void)ctas;
    enum { RING_BYTES_FOR_EACH_SM = 72 * 1024 };
    return (int)min_i64(RING_BYTES_FOR_EACH_SM / plan->tiling.stage_bytes, GEMV_STAGES);
}

static void define(const gemm_problem *p, const gemm_tiling *t, kernel_spec *spec) {
    input_config input = input_config_of(p, t, true);
    define_activations(&input, spec);
}

/* A layer's second kernel slows as experts widen and its rings hold less of them, and the cost of
 * the width stands for that. Past one group of slots, blocks wait for each other's places. It
 * quantises for itself, so no input pass counts. */
static double microseconds(const gemm_problem *p, const gemm_plan *plan, int64_t m) {
    (void)plan;
    const fitted_costs *f = p->costs;
    double slots = (double)max_i64(m, 1), n = (double)p->desc->n;
    double memory = (double)p->packing.slice_bytes / (1e-6 * p->profile->bytes_per_second);
    double decode = n * (double)p->desc->k * f->gemv_decode * 1e-6 / p->profile->multiprocessors;
    double each = fmax(memory * f->gemv_memory, decode) + f->gemv_per_slot + f->gemv_width * n * n;
    return f->gemv_start + slots * each * (m > GEMV_GROUP_SLOTS ? 2 : 1);
}

const kernel_family gemv_family = {
    NIB_KERNEL_GEMV,
    "gemv",
    "gemv/gemv.cu",
    "nibble_gemv",
    .needs = HAS_WGMMA,
    .grid = GRID_SLOTS,
    .late_scale_rows = 1,
    .block_m = {1},
    .block_n = {16},
    .block_k = {STEP_K},
    .least_stages = 2,
    .most_stages = GEMV_STAGES,
    .route = route,
    .complete = complete,
    .useful_stages = useful_stages,
    .define = define,
    .microseconds = microseconds,
};

gemv_grid gemv_grid_of(const gemm_problem *p, int64_t m) {
    int64_t groups = ceil_div(m, GEMV_GROUP_SLOTS), slots = min_i64(m, GEMV_GROUP_SLOTS);
    return (gemv_grid){groups, max_i64(p->profile->multiprocessors, least_blocks(p, slots)),
                       GEMV_GROUP_SLOTS};
}

gemv_grid gemv_sum_grid(const gemm_problem *p, int64_t tokens, int top_k) {
    int64_t least = ceil_div(p->packing.tiles, GEMV_RUNS / top_k);
    return (gemv_grid){tokens, max_i64(p->profile->multiprocessors / tokens, least), top_k};
}

unsigned gemv_sum_delay(const gemm_problem *gate_up, gemv_grid grid) {
    const profile *gpu = gate_up->profile;
    if (grid.groups > 1 || grid.blocks > gpu->multiprocessors)
        return 0;
    double seconds = (double)gate_up->packing.slice_bytes / gpu->bytes_per_second;
    return (unsigned)(gate_up->costs->gemv_sum_delay * seconds * gpu->clock_hz);
}

/* With its usual ring. False if the family cannot take the problem. */
static bool make_plan(const gemm_problem *p, gemm_plan *plan) {
    *plan = (gemm_plan){
        {&gemv_family, 0, 1, 16, STEP_K}, .split_k = 1, .cluster_n = 1, .ctas_per_sm = 1};
    gemm_tiling *t = &plan->tiling;
    if (!(p->profile->has & gemv_family.needs) || route(p, t) != NIB_OK || complete(p, t) != NIB_OK)
        return false;
    plan->smem_bytes =
        t->header_bytes + t->staging_bytes + useful_stages(p, plan, 1) * t->stage_bytes;
    return true;
}

bool gemv_sum_plan(const gemm_problem *gate_up, const gemm_problem *p, int top_k, gemm_plan *plan,
                   kernel_spec *spec) {
    nib_options options = *p->options;
    options.layout = NIB_INDEXED;
    gemm_problem down = *p;
    down.options = &options;
    gemm_plan first;
    if ((options.kernel && options.kernel != NIB_KERNEL_GEMV) || !make_plan(gate_up, &first) ||
        !make_plan(&down, plan))
        return false;
    const gemm_tiling *t = &plan->tiling;
    const profile *gpu = p->profile;
    int64_t others = t->header_bytes + top_k * row_bytes(p, t);
    int64_t room = gpu->smem_per_sm - 2 * gpu->smem_reserved - first.smem_bytes - others;
    int64_t tiles = ceil_div(p->packing.tiles, gemv_sum_grid(p, 1, top_k).blocks);
    int64_t all = ceil_div(tiles * top_k * ceil_div(p->desc->k, STEP_K), GEMV_WARPS);
    plan->stages = (int)max_i64(min_i64(min_i64(all, GEMV_STAGES), room / t->stage_bytes), 2);
    plan->smem_bytes = (int)(others + (int64_t)plan->stages * t->stage_bytes);
    role_spec(&down, plan, ROLE_MULTIPLY, spec);
    spec->source = "moe/gemv_sum.cu";
    spec->entry = "nibble_moe_gemv_sum";
    return plan->smem_bytes <= gpu->smem_per_block;
}
