#include "plan/cost.h"

#include "sm90/heights.h"

#include <math.h>
#include <stdlib.h>

const fitted_costs h100_costs = {
#define COST(name, value) .name = (value),
#include "plan/fitted_costs.inc"
#undef COST
};

/* The rows of one expert. */
typedef struct row_count {
    double mean, deviation;
} row_count;

/* Routing is taken to be uniformly random, so that they are binomial. Masked experts' counts gather
 * the tokens of many ranks, and vary by more than chance alone would make them. */
static row_count row_count_of(const gemm_problem *p, int64_t m) {
    double experts = p->desc->experts, rows = (double)max_i64(m, 1);
    if (p->options->layout == NIB_MASKED && experts > 1)
        return (row_count){rows, fmax(sqrt(rows), rows / 6)};
    return (row_count){rows / experts, sqrt(rows / experts * (1 - 1 / experts))};
}

workload workload_of(const gemm_problem *p, int block_m, int64_t m) {
    row_count each = row_count_of(p, m);
    double experts = p->desc->experts, mean = each.mean, deviation = each.deviation;
    double rows = experts * mean;
    if (experts == 1)
        return (workload){ceil(rows / block_m), rows / ceil(rows / block_m), 1};
    double active = experts * (1 - pow(1 - 1 / experts, rows));
    double certain = fmax(floor((mean - 4 * deviation) / block_m), 1), tiles = active * certain;
    for (int64_t more = (int64_t)certain; (double)more * block_m < mean + 4 * deviation; more++)
        tiles += experts * erfc(((double)more * block_m + 0.5 - mean) / (deviation * M_SQRT2)) / 2;
    return (workload){tiles, rows / tiles, active};
}

static int loop_height(const gemm_tiling *t, int64_t rows) {
    int height = t->piece_rows ? (int)round_up(rows, t->piece_rows) : t->block_m;
    for (int i = 1; i < t->heights; i++)
        if (rows <= LOOP_HEIGHT(t->block_m, i))
            height = (int)min_i64(height, LOOP_HEIGHT(t->block_m, i));
    return height;
}

/* The tokens that the average tile multiplies, over eight equally likely counts of an expert's. */
static double mean_height(const gemm_problem *p, const gemm_tiling *t, int64_t m) {
    static const double quantiles[] = {-1.53, -0.89, -0.49, -0.16, 0.16, 0.49, 0.89, 1.53};
    if (t->heights < 2 && !t->piece_rows)
        return t->block_m;
    row_count each = row_count_of(p, m);
    int64_t tokens = 0, tiles = 0;
    for (int i = 0; i < NIB_COUNT(quantiles); i++) {
        int64_t rows = max_i64((int64_t)(each.mean + quantiles[i] * each.deviation), 1);
        int64_t full = (rows - 1) / t->block_m;
        tokens += full * t->block_m + loop_height(t, rows - full * t->block_m);
        tiles += full + 1;
    }
    return (double)tokens / (double)tiles;
}

static double split_time(const fitted_costs *f, const gemm_plan *plan) {
    return cluster_k(plan) > 1 ? f->split_start + f->split_per_block * plan->split_k : 0;
}

loop_costs usual_costs(const gemm_problem *p, const gemm_plan *plan, loop_rates rates) {
    const gemm_tiling *t = &plan->tiling;
    const fitted_costs *f = p->costs;
    if (p->packing.bits == OPERAND_BITS(t->operand)) /* there is nothing to widen */
        rates.decode /= 3;
    else if (OPERAND_BYTES(p->packing.placement) != OPERAND_BYTES(t->operand))
        rates.decode *= f->decode_misplaced;
    if (has_split_scales(p, t))
        rates.decode *= scales_late(p, t) ? f->decode_late_scales : f->decode_split_scales;
    if (format_is_gguf(p->desc->weights.format))
        rates.decode *= p->packing.grid_bytes   ? f->decode_gguf_grid
                        : p->packing.small_bits ? f->decode_gguf_small_scales
                                                : f->decode_gguf;
    double per_output = p->desc->halves ? f->per_gated_output : f->per_output;
    double next_tile = plan->cluster_n > 1 ? f->next_tile_multicast : f->next_tile;
    bool gathers = p->options->layout == NIB_INDEXED && uses_tma(t) && !needs_gather_pass(p, plan);
    if (gathers) /* its copies take turns in shared memory beside the tensor cores' reads */
        rates.fixed +=
            f->gather_per_stage + f->gather_per_staged_byte * t->block_m * stage_row_bytes(t);
    return (loop_costs){
        .rates = rates,
        .warps = t->warps_n * t->warps_k,
        .stage_factor = 1,
        .busy_factor = 1,
        .stages_held = f->stages_held,
        .output_per_row = per_output * t->block_n + f->per_output_row,
        .hidden_rows = plan->split_k == 1 ? t->staged_rows : 0,
        .restart =
            uses_tma(t) && plan->split_k == 1 ? next_tile : f->next_block + split_time(f, plan),
        .crowding = f->crowding,
        .drain = f->drain,
        .issue_per_row_pair = gathers ? 2 * f->gather_per_byte * stage_row_bytes(t) : 0,
    };
}

/* Limits overlap imperfectly: the largest, and more where others come near it. */
static double slowest(double a, double b, double c) {
    a *= a, b *= b, c *= c;
    return sqrt(sqrt(a * a + b * b + c * c));
}

/* Routing or an input pass. */
static bool has_earlier_kernel(const gemm_problem *p, const gemm_plan *plan) {
    return p->options->layout != NIB_DENSE || needs_input_pass(p, &plan->tiling);
}

/* After an earlier kernel of its own, or the caller's if asked. */
static bool launches_dependently(const gemm_problem *p, const gemm_plan *plan) {
    return p->profile->has & HAS_DEPENDENT_LAUNCH &&
           (p->options->pdl || has_earlier_kernel(p, plan));
}

/* What the busiest multiprocessor does: so many tiles, in so many waves. */
typedef struct share {
    double tiles, waves;
    double early; /* the part of all the blocks that run before the last wave */
} share;

static share share_of(const gemm_problem *p, const gemm_plan *plan, double row_tiles,
                      double blocks) {
    /* A cluster lies within one group of multiprocessors, so a large one cannot use them all. */
    static const double usable[] = {1, 1, 0.88, 0.91, 0.78, 0.78, 0.78, 0.85};
    double load = blocks / (p->profile->multiprocessors * usable[cluster_k(plan) - 1]);
    double ctas = plan->ctas_per_sm, experts = p->desc->experts;
    share s = {ceil(load)};
    s.waves = ceil(s.tiles / ctas);
    /* A dependent launch can fill one multiprocessor while another stands idle. */
    if (launches_dependently(p, plan) && ctas > 1 && load < ctas)
        s.tiles = load + p->costs->paired_blocks * (ctas - load);
    /* Routing decides how full the last wave is, unless every expert has just one tile. */
    if (experts > 1 && fabs(row_tiles - experts) > 0.3 && load > 2 * ctas)
        s = (share){load + p->costs->routed_extra_tiles,
                    load / ctas + p->costs->routed_extra_waves};
    s.early = fmin(1, (s.waves - 1) * ctas / load);
    return s;
}

double setup_time(const gemm_problem *p, const gemm_plan *plan, int64_t m) {
    const fitted_costs *f = p->costs;
    double elements_per_us = f->input_pass_rate * 1e-6 * p->profile->bytes_per_second;
    double time = split_time(f, plan) + (plan->cluster_n > 1 ? f->multicast_start : 0);
    if (p->options->layout != NIB_DENSE)
        time += f->routing_kernel;
    if (needs_gather_pass(p, plan))
        time += f->gather_pass_start +
                (double)m * (double)p->desc->k * OPERAND_BITS(plan->tiling.operand) / 8 /
                    (f->gather_pass_rate * 1e-6 * p->profile->bytes_per_second);
    if (splits_in_memory(plan)) /* each part's sums are written and read */
        time += f->finish_start + (plan->split_k + f->finish_parts) * (double)round_up(m, 8) *
                                      (double)p->desc->n /
                                      (f->finish_rate * 1e-6 * p->profile->bytes_per_second);
    if (needs_input_pass(p, &plan->tiling))
        time += f->input_pass_start + (double)m * (double)p->desc->k / elements_per_us;
    return time;
}

typedef struct stage_times {
    double full; /* when the multiprocessor is full of work */
    double lone; /* when a block has it alone */
} stage_times;

static stage_times stage_times_of(const gemm_problem *p, const gemm_tiling *t, const loop_costs *c,
                                  int64_t m) {
    const profile *gpu = p->profile;
    const loop_rates *r = &c->rates;
    double weights = t->block_n * t->block_k;
    double tensor = weights * mean_height(p, t, m) * r->tensor * 2e6 * gpu->multiprocessors /
                    profile_flops(gpu);
    double decode = weights * r->decode * 1e-6;
    double full = sqrt(tensor * tensor + decode * decode + r->clash * tensor * decode) +
                  r->warp * c->warps + r->fixed;
    double lone = r->stage + (tensor * r->lone_tensor + decode * r->lone_decode) * 4 / c->warps;
    return (stage_times){full * c->stage_factor, lone};
}

/* To move each active expert's weights, X and Y once. */
static double memory_time(const gemm_problem *p, const gemm_tiling *t, workload w) {
    double n = (double)p->desc->n, k = (double)p->desc->k;
    double bytes = w.experts * (double)p->packing.slice_bytes +
                   w.row_tiles * w.rows_per_tile * (k * OPERAND_BITS(t->operand) / 8 + 2 * n);
    return bytes / (p->costs->memory_rate * 1e-6 * p->profile->bytes_per_second);
}

/* A tile's steps along K, and what one step loads. */
typedef struct tile_walk {
    double steps, rows, w_bytes, x_bytes;
} tile_walk;

static tile_walk walk_of(const gemm_problem *p, const gemm_plan *plan, double rows) {
    const gemm_tiling *t = &plan->tiling;
    double steps = (double)plan->k_per_split / t->block_k;
    if (!t->family->trims)
        steps = ceil(steps);
    double x_rows = uses_tma(t) && !trims_last_tile(p, t) ? t->block_m : rows;
    return (tile_walk){steps, rows, stage_weight_bytes(p, t), x_rows * stage_row_bytes(t)};
}

/* From the first loads to the last products. `gaps` lie between tiles, and `memory` is the least
 * time that memory needs. */
static double busy_time(const gemm_problem *p, const gemm_plan *plan, const loop_costs *c, share s,
                        tile_walk walk, stage_times stage, double gaps, double memory) {
    const fitted_costs *f = p->costs;
    double steps = walk.steps, bytes = walk.w_bytes + walk.x_bytes;
    double products = s.tiles * steps * stage.full, alone = s.waves * steps * stage.lone;
    /* From one refill of a stage to the next, which takes longer while memory is busy. */
    double round_trip = f->load_latency + f->load_queueing * memory / (memory + products) +
                        c->stages_held * stage.full + bytes * f->load_per_byte;
    double refills = s.waves * fmax(steps - plan->stages, 0) * round_trip / plan->stages;
    double work = fmax(products, fmax(alone, refills)) + gaps;
    /* Activations come from L2. */
    double arrival = walk.w_bytes / f->weight_bytes_per_us + walk.x_bytes / f->token_bytes_per_us;
    double issue = c->issue + c->issue_per_row_pair * ceil(walk.rows / 2);
    double loads = steps * fmax(s.tiles * arrival, s.waves * issue), last = 1 / s.waves;
    double busy = slowest(work * (1 - last), loads * (1 - last), memory * s.early) +
                  slowest(work * last, loads * last, memory * (1 - s.early));
    /* Nothing is hidden entirely. */
    busy += f->unhidden_work * work + f->unhidden_loads * loads + f->unhidden_refills * refills +
            f->unhidden_lone_work * alone;
    /* A shallow ring runs dry at times, and more often where few tiles share their weights. */
    bool routed = p->desc->experts > 1;
    double dry = (routed ? f->dry_ring_routed : f->dry_ring) * steps * stage.full / plan->stages;
    return busy * c->busy_factor + s.waves * (dry + (routed ? f->routed_per_byte * bytes : 0));
}

/* To start the first blocks. */
static double start_time(const gemm_problem *p, const gemm_plan *plan, const loop_costs *c, share s,
                         double blocks) {
    const fitted_costs *f = p->costs;
    double first_blocks = fmin(blocks / p->profile->multiprocessors, plan->ctas_per_sm);
    double start = f->start_per_block * first_blocks + f->start_per_stage * plan->stages +
                   (plan->ctas_per_sm > 1 && s.tiles > 1 ? c->crowding : 0);
    bool under_caller = launches_dependently(p, plan) && !has_earlier_kernel(p, plan);
    return c->rates.start + start * (under_caller ? f->start_under_caller : 1);
}

double loop_microseconds(const gemm_problem *p, const gemm_plan *plan, int64_t m,
                         const loop_costs *c) {
    const gemm_tiling *t = &plan->tiling;
    workload w = workload_of(p, t->block_m, m);
    double columns = (double)round_up(ceil_div(p->desc->n, t->block_n), plan->cluster_n);
    double blocks = w.row_tiles * columns * plan->split_k;
    share s = share_of(p, plan, w.row_tiles, blocks);
    /* In a single wave, the fullest tile decides. */
    double rows = s.waves == 1 && p->desc->experts == 1 ? fmin((double)max_i64(m, 1), t->block_m)
                                                        : w.rows_per_tile;
    tile_walk walk = walk_of(p, plan, rows);

    stage_times stage = stage_times_of(p, t, c, m);
    double output = c->output + c->output_per_row * fmax(rows - c->hidden_rows, 0);
    double gap = c->stores_apart ? fmax(output - walk.steps * stage.full, c->restart)
                                 : output + c->restart + c->restart_per_row * rows;
    double memory = memory_time(p, t, w);
    double busy = busy_time(p, plan, c, s, walk, stage, (s.waves - 1) * gap, memory);
    double shared = shares_weights(p, plan, m) ? walk.w_bytes : walk.x_bytes;
    double l2_bytes =
        blocks * walk.steps * (walk.w_bytes + walk.x_bytes - shared * (plan->cluster_n - 1) / 2);
    return setup_time(p, plan, m) + start_time(p, plan, c, s, blocks) + busy +
           l2_bytes * p->costs->per_l2_byte + c->drain * stage.full + output;
}

static int compare_times(const void *a, const void *b) {
    double first = ((const gemm_plan *)a)->microseconds,
           second = ((const gemm_plan *)b)->microseconds;
    return (first > second) - (first < second);
}

void plans_rank(const gemm_problem *problem, plan_list *list, int64_t m) {
    for (int i = 0; i < list->count; i++)
        list->plans[i].microseconds = estimate_microseconds(problem, &list->plans[i], m);
    qsort(list->plans, (size_t)list->count, sizeof(gemm_plan), compare_times);
}
