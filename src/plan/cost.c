/* The cost model. Times are in microseconds. bench/fit.py writes the marked constants. It fits them
 * together to timings on an H100, so that the first choice is near the fastest. None is a
 * measurement in itself. */
#include "plan/tiling.h"

#include "sm90/heights.h"

#include <math.h>
#include <stdlib.h>

#ifndef FIT
#define FIT(value) (value)
#endif

typedef struct workload {
    double row_tiles, rows_per_tile, experts;
} workload;

/* Routing is taken to be uniformly random, so that an expert's rows are binomial. */
static workload workload_of(const gemm_problem *p, int block_m, int64_t m) {
    double experts = p->desc->experts, rows = (double)max_i64(m, 1);
    if (p->options->layout == NIB_MASKED || experts == 1) {
        double tiles = ceil(rows / block_m);
        return (workload){experts * tiles, rows / tiles, experts};
    }
    double mean = rows / experts, deviation = sqrt(mean * (1 - 1 / experts));
    double active = experts * (1 - pow(1 - 1 / experts, rows));
    double certain = fmax(floor((mean - 4 * deviation) / block_m), 1), tiles = active * certain;
    for (int64_t more = (int64_t)certain; (double)more * block_m < mean + 4 * deviation; more++)
        tiles += experts * erfc(((double)more * block_m + 0.5 - mean) / (deviation * M_SQRT2)) / 2;
    return (workload){tiles, rows / tiles, active};
}

static int loop_height(const gemm_tiling *t, int64_t rows) {
    int height = t->block_m;
    for (int i = 1; i < t->heights; i++)
        if (rows <= LOOP_HEIGHT(t->block_m, i))
            height = (int)min_i64(height, LOOP_HEIGHT(t->block_m, i));
    return height;
}

/* The tokens that the average tile multiplies, over eight equally likely counts of an expert's. */
static double mean_height(const gemm_problem *p, const gemm_tiling *t, int64_t m) {
    static const double quantiles[] = {-1.53, -0.89, -0.49, -0.16, 0.16, 0.49, 0.89, 1.53};
    if (t->heights < 2)
        return t->block_m;
    double experts = p->options->layout == NIB_MASKED ? 1 : p->desc->experts;
    double mean = (double)m / experts, deviation = sqrt(mean * (1 - 1 / experts));
    int64_t tokens = 0, tiles = 0;
    for (int i = 0; i < NIB_COUNT(quantiles); i++) {
        int64_t rows = max_i64((int64_t)(mean + quantiles[i] * deviation), 1);
        int64_t full = (rows - 1) / t->block_m;
        tokens += full * t->block_m + loop_height(t, rows - full * t->block_m);
        tiles += full + 1;
    }
    return (double)tokens / (double)tiles;
}

/* A main loop's costs. Those per weight are in picoseconds of one multiprocessor. */
typedef struct loop_costs {
    double start;
    double tensor;      /* as a multiple of the nominal 16-bit time */
    double decode;      /* per weight */
    double stage;       /* for one warp to pass through a stage's barriers */
    double lone_tensor; /* the shares of those two that a warp cannot overlap with its own work */
    double lone_decode;
    double warp;  /* that each warp adds to a stage */
    double fixed; /* that a stage takes whatever its size */
    double clash; /* how far products and decoding delay each other */
} loop_costs;

/* For MXFP4 on its main route. */
static loop_costs kernel_costs(const gemm_tiling *t) {
    double bits = OPERAND_BITS(t->operand);
    bool wide = OPERAND_BYTES(t->operand) == 2;
    switch (t->kernel) {
    case NIB_KERNEL_WGMMA:
        return wide ? (loop_costs){FIT(1.44), FIT(0.894),   FIT(12.5),   FIT(0.00335), FIT(0.641),
                                   FIT(1.3),  FIT(0.00303), FIT(0.0122), FIT(0.0825)}
                    : (loop_costs){FIT(1.43), FIT(0.421),   FIT(6.64),   FIT(0.0753), FIT(1.12),
                                   FIT(1.03), FIT(0.00696), FIT(0.0183), FIT(0.995)};
    case NIB_KERNEL_PORTABLE: /* not fitted, nor are the next two */
        return (loop_costs){2.7, 1.5, 13, 0.048, 0.61, 0.59};
    case NIB_KERNEL_SCALED: /* these GPUs add 16-bit products at half rate */
        return (loop_costs){2.7, bits / 24, 6, 0.048, 1, 0.6};
    case NIB_KERNEL_TCGEN05:
        return (loop_costs){1.9, bits / 16, wide ? 17 : 8, 0.15, 0, 1, 0.0019};
    default:
        return (loop_costs){FIT(1.1),  FIT(0.779),    FIT(10.1),   FIT(0.112), FIT(1.75),
                            FIT(0.72), FIT(0.000418), FIT(0.0132), FIT(5.78)};
    }
}

static loop_costs costs_of(const gemm_problem *p, const gemm_tiling *t) {
    loop_costs c = kernel_costs(t);
    if (p->packing.bits == OPERAND_BITS(t->operand)) /* there is nothing to widen */
        c.decode /= 3;
    else if (OPERAND_BYTES(p->packing.placement) != OPERAND_BYTES(t->operand))
        c.decode *= FIT(1.34); /* the bits were placed for another route */
    if (format_is_gguf(p->desc->weights.format))
        c.decode *= p->packing.small_bits ? FIT(2.69) : FIT(1.27);
    if (t->kernel == NIB_KERNEL_GENERAL)
        c.decode *= 200;
    return c;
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
    return has_dependent_launch(p->profile->target) &&
           (p->options->pdl || has_earlier_kernel(p, plan));
}

/* What the busiest multiprocessor does: so many tiles, in so many turns. */
typedef struct share {
    double tiles, waves;
    double early; /* the part of all the blocks that run before the last turn */
} share;

static share share_of(const gemm_problem *p, const gemm_plan *plan, double row_tiles,
                      double blocks) {
    /* A cluster lies within one group of multiprocessors, so a large one cannot use them all. */
    static const double usable[] = {1, 1, 0.88, 0.91, 0.78, 0.78, 0.78, 0.85};
    double load = blocks / (p->profile->multiprocessors * usable[plan->split_k - 1]);
    double ctas = plan->ctas_per_sm, experts = p->desc->experts;
    share s = {ceil(load)};
    s.waves = ceil(s.tiles / ctas);
    /* A dependent launch can fill one multiprocessor while another stands idle. */
    if (launches_dependently(p, plan) && ctas > 1 && load < ctas)
        s.tiles = load + FIT(0.759) * (ctas - load);
    /* Routing decides how full the last turn is, unless every expert has just one tile. */
    const double extra_tiles = FIT(1.41), extra_waves = FIT(0.158);
    if (experts > 1 && fabs(row_tiles - experts) > 0.3 && load > 2 * ctas)
        s = (share){load + extra_tiles, load / ctas + extra_waves};
    s.early = fmin(1, (s.waves - 1) * ctas / load);
    return s;
}

static double epilogue_time(const gemm_problem *p, const gemm_plan *plan, double rows) {
    const gemm_tiling *t = &plan->tiling;
    if (t->kernel == NIB_KERNEL_STREAM) { /* its warps' sums meet in shared memory */
        const double per_output = FIT(6.4e-05), per_partial_sum = FIT(6.73e-05);
        return (per_output * rows + per_partial_sum * t->block_m * t->warps_k) * t->block_n;
    }
    if (plan->split_k > 1) {
        const double per_output = FIT(7.55e-05), per_partial_row = FIT(0.00338);
        const double per_column = FIT(0.00239);
        return (per_output * rows + per_column) * t->block_n +
               per_partial_row * t->block_m * plan->split_k;
    }
    if (t->kernel == NIB_KERNEL_WGMMA) { /* what it stages overlaps with the next tile */
        int staged = t->staging_bytes / staged_row_bytes(p, t);
        rows = fmax(rows - staged, 0);
    }
    double per_output = t->accumulators ? 4.8e-5 : p->desc->halves ? FIT(6.35e-05) : FIT(7.58e-05);
    const double per_row = FIT(0.00269);
    return rows * (per_output * t->block_n + per_row);
}

static double split_time(const gemm_plan *plan) {
    const double cluster_start = FIT(0.14), per_block = FIT(0.00783);
    return plan->split_k > 1 ? cluster_start + per_block * plan->split_k : 0;
}

static double setup_time(const gemm_problem *p, const gemm_plan *plan, int64_t m) {
    const double pairing = FIT(0.962), routing = FIT(1.61), pass_start = FIT(0.897);
    double elements_per_us = FIT(0.459) * 1e-6 * p->profile->bytes_per_second;
    double time = split_time(plan) + (plan->cluster_n > 1 ? pairing : 0);
    if (p->options->layout != NIB_DENSE)
        time += routing;
    if (needs_input_pass(p, &plan->tiling))
        time += pass_start + (double)m * (double)p->desc->k / elements_per_us;
    return time;
}

/* For a block's copying threads to ask for a stage. The stream kernel's take two rows at a time. */
static double issue_time(const gemm_tiling *t, double rows) {
    const double by_tma = FIT(0.135), by_threads = FIT(0.0444), per_column = FIT(0.00016);
    if (t->kernel == NIB_KERNEL_STREAM)
        return by_threads + per_column * ceil(rows / 2) * t->block_k;
    return t->kernel == NIB_KERNEL_WGMMA ? by_tma : 0;
}

/* From the end of one tile's stores to the start of the next tile's products. */
static double restart_time(const gemm_plan *plan, double rows) {
    double same_block = plan->cluster_n > 1 ? FIT(0.556) : FIT(0.438);
    if (plan->tiling.kernel == NIB_KERNEL_WGMMA && plan->tiling.block_n == 64)
        same_block += FIT(0.0046) * rows; /* no other warpgroup multiplies while this one stores */
    double new_block = plan->tiling.kernel == NIB_KERNEL_STREAM ? FIT(1.49) : FIT(2.7);
    bool persistent = uses_tma(&plan->tiling) && plan->split_k == 1;
    return persistent ? same_block : new_block + split_time(plan);
}

typedef struct stage_times {
    double full; /* when the multiprocessor is full of work */
    double lone; /* when a block has it alone */
} stage_times;

static stage_times stage_times_of(const gemm_problem *p, const gemm_tiling *t, const loop_costs *c,
                                  int64_t m) {
    const profile *gpu = p->profile;
    int warps = t->accumulators ? 8
                : uses_tma(t)   ? t->threads / 32 - 4
                                : (int)max_i64((int64_t)t->warps_n * t->warps_k, 1);
    double weights = t->block_n * t->block_k;
    double tensor =
        weights * mean_height(p, t, m) * c->tensor * 2e6 * gpu->multiprocessors / gpu->flops;
    double decode = weights * c->decode * 1e-6;
    double full = sqrt(tensor * tensor + decode * decode + c->clash * tensor * decode) +
                  c->warp * warps + c->fixed;
    /* Two kinds of tile that were found to be slower than their size explains. */
    if (t->kernel == NIB_KERNEL_WGMMA && t->block_m > 192)
        full *= FIT(1.13);
    if (t->kernel == NIB_KERNEL_WGMMA && t->block_k == 64 && t->block_n == 256)
        full += FIT(0.0244);
    double lone = c->stage + (tensor * c->lone_tensor + decode * c->lone_decode) * 4 / warps;
    return (stage_times){full, lone};
}

/* From one refill of a stage to the next. `pressure`, from 0 to 1, is how busy memory is. */
static double round_trip_time(const gemm_tiling *t, double stage, double bytes, double pressure) {
    const double latency = FIT(1.05), queueing = FIT(0.799), per_byte = FIT(3.61e-07);
    double stages_held = FIT(1.35);
    if (t->kernel == NIB_KERNEL_WGMMA) { /* it reads ahead, and its warpgroups drift apart */
        double read_ahead = FIT(46.8) / t->block_k, drift = t->block_n > 64 ? FIT(0.291) : 0;
        stages_held = FIT(1.09) + read_ahead + drift;
    }
    return latency + queueing * pressure + stages_held * stage + bytes * per_byte;
}

/* For one multiprocessor to receive a stage. Activations come from L2. */
static double load_time(double w_bytes, double x_bytes) {
    const double w_rate = FIT(7.17e+04), x_rate = FIT(2.2e+05); /* bytes per microsecond */
    return w_bytes / w_rate + x_bytes / x_rate;
}

/* To move each active expert's weights, X and Y once. */
static double memory_time(const gemm_problem *p, const gemm_tiling *t, double experts, int64_t m) {
    double n = (double)p->desc->n, k = (double)p->desc->k;
    double bytes = experts * (double)p->packing.slice_bytes +
                   (double)m * (k * OPERAND_BITS(t->operand) / 8 + 2 * n);
    return bytes / (FIT(1.32) * 1e-6 * p->profile->bytes_per_second);
}

/* A tile's steps along K, and what one step loads. */
typedef struct tile_walk {
    double steps, rows, w_bytes, x_bytes;
} tile_walk;

static tile_walk walk_of(const gemm_problem *p, const gemm_plan *plan, double rows) {
    const gemm_tiling *t = &plan->tiling;
    double steps = (double)plan->k_per_split / t->block_k;
    if (t->kernel != NIB_KERNEL_WGMMA) /* which skips the end of a stage */
        steps = ceil(steps);
    double x_rows = uses_tma(t) && !trims_last_tile(p, t) ? t->block_m : rows;
    return (tile_walk){steps, rows, stage_weight_bytes(p, t), x_rows * stage_row_bytes(t)};
}

/* From the first loads to the last products. `gaps` lie between tiles, and `memory` is the least
 * time that memory needs. */
static double busy_time(const gemm_problem *p, const gemm_plan *plan, share s, tile_walk walk,
                        stage_times stage, double gaps, double memory) {
    const gemm_tiling *t = &plan->tiling;
    double steps = walk.steps, bytes = walk.w_bytes + walk.x_bytes;
    double products = s.tiles * steps * stage.full, alone = s.waves * steps * stage.lone;
    double round_trip = round_trip_time(t, stage.full, bytes, memory / (memory + products));
    double refills = s.waves * fmax(steps - plan->stages, 0) * round_trip / plan->stages;
    double work = fmax(products, fmax(alone, refills)) + gaps;
    double loads = steps * fmax(s.tiles * load_time(walk.w_bytes, walk.x_bytes),
                                s.waves * issue_time(t, walk.rows));
    double last = 1 / s.waves;
    double busy = slowest(work * (1 - last), loads * (1 - last), memory * s.early) +
                  slowest(work * last, loads * last, memory * (1 - s.early));
    /* Nothing is hidden entirely. */
    busy += FIT(0.0172) * work + FIT(0.178) * loads + FIT(0.0028) * refills + FIT(0.0117) * alone;
    if (t->kernel == NIB_KERNEL_WGMMA && plan->stages == 2) /* it reads both at once */
        busy *= FIT(1.09);
    /* A shallow ring runs dry at times, and more often where few tiles share their weights. */
    bool routed = p->desc->experts > 1;
    busy += (routed ? FIT(0.585) : FIT(0.0292)) * s.waves * steps * stage.full / plan->stages;
    return busy + (routed ? FIT(2.09e-06) * s.waves * bytes : 0);
}

/* To start the first blocks, and to multiply the last stages. */
static double ends_time(const gemm_problem *p, const gemm_plan *plan, share s, double blocks,
                        double stage) {
    bool stream = plan->tiling.kernel == NIB_KERNEL_STREAM;
    const double per_block = FIT(0.454), per_stage = FIT(0.0211);
    double crowding = stream ? FIT(0.442) : FIT(0.416), drain = stream ? FIT(1.35) : FIT(2.19);
    double first_blocks = fmin(blocks / p->profile->multiprocessors, plan->ctas_per_sm);
    double start = per_block * first_blocks + per_stage * plan->stages +
                   (plan->ctas_per_sm > 1 && s.tiles > 1 ? crowding : 0);
    if (launches_dependently(p, plan) && !has_earlier_kernel(p, plan))
        start *= FIT(0.689); /* it starts under the caller's kernel */
    return start + drain * stage;
}

double estimate_microseconds(const gemm_problem *problem, const gemm_plan *plan, int64_t m) {
    const gemm_tiling *t = &plan->tiling;
    workload w = workload_of(problem, t->block_m, m);
    if (is_dot(t->kernel))
        return setup_time(problem, plan, m) +
               dot_microseconds(problem, plan, w.row_tiles, w.rows_per_tile);
    double columns = (double)round_up(ceil_div(problem->desc->n, t->block_n), plan->cluster_n);
    double blocks = w.row_tiles * columns * plan->split_k;
    share s = share_of(problem, plan, w.row_tiles, blocks);
    /* In a single turn, the fullest tile decides. */
    double rows = s.waves == 1 && problem->desc->experts == 1
                      ? fmin((double)max_i64(m, 1), t->block_m)
                      : w.rows_per_tile;
    tile_walk walk = walk_of(problem, plan, rows);

    loop_costs c = costs_of(problem, t);
    stage_times stage = stage_times_of(problem, t, &c, m);
    double epilogue = epilogue_time(problem, plan, rows);
    double gap = t->accumulators > 1 /* the next tile starts at once */
                     ? fmax(epilogue - walk.steps * stage.full, 0)
                     : epilogue + restart_time(plan, rows);
    double memory = memory_time(problem, t, w.experts, m);
    double busy = busy_time(problem, plan, s, walk, stage, (s.waves - 1) * gap, memory);

    /* Traffic from L2 draws power, and so lowers the clock. */
    const double per_l2_byte = FIT(6.4e-09);
    busy += blocks * walk.steps * (walk.w_bytes + walk.x_bytes / plan->cluster_n) * per_l2_byte;
    double ends = ends_time(problem, plan, s, blocks, stage.full);
    return setup_time(problem, plan, m) + c.start + ends + busy + epilogue;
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
