/* The cost model. Times are in microseconds. The constants were fitted to timings of MXFP4 on an
 * H100, as bench/sweep.py takes them, so that the first choice is near the fastest. */
#include "plan/tiling.h"

#include "sm90/heights.h"

#include <math.h>
#include <stdlib.h>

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
    double warp; /* that each warp adds to a stage */
} loop_costs;

static loop_costs costs_of(const gemm_problem *p, const gemm_tiling *t) {
    const loop_costs mma = {2.42, 3, 10.7, 0.123, 0.452, 0.275, 0.00216};
    const loop_costs wgmma16 = {2.77, 1.06, 10.9, 0.0263, 0.481, 0.912, 0.00212};
    const loop_costs wgmma8 = {2, 0.55, 8.84, 0.119, 1.45, 1.16, 0.014};
    loop_costs c = t->kernel != NIB_KERNEL_WGMMA    ? mma
                   : OPERAND_BYTES(t->operand) == 2 ? wgmma16
                                                    : wgmma8;
    if (t->kernel == NIB_KERNEL_PORTABLE) /* not fitted, nor are the next two */
        c = (loop_costs){2.7, 1.5, 13, 0.048, 0.61, 0.59};
    if (t->kernel == NIB_KERNEL_SCALED) /* these GPUs add 16-bit products at half rate */
        c = (loop_costs){2.7, OPERAND_BITS(t->operand) / 24.0, 6, 0.048, 1, 0.6};
    if (t->kernel == NIB_KERNEL_TCGEN05)
        c = (loop_costs){3,
                         OPERAND_BITS(t->operand) / 16.0,
                         OPERAND_BYTES(t->operand) == 2 ? 17 : 8,
                         0.15,
                         0,
                         1,
                         0.0019};
    if (t->kernel == NIB_KERNEL_WGMMA && t->block_n == 256) /* a warp has two tiles */
        c.decode *= 1.16;
    if (p->packing.bits == OPERAND_BITS(t->operand))
        c.decode /= 3;
    else if (OPERAND_BYTES(p->packing.placement) != OPERAND_BYTES(t->operand))
        c.decode *= 1.64;
    if (format_is_gguf(p->desc->weights.format)) /* by a count of instructions, not fitted */
        c.decode *= p->packing.small_bits ? 3 : 2;
    if (t->kernel == NIB_KERNEL_GENERAL)
        c.decode *= 200;
    return c;
}

/* Limits overlap imperfectly: the largest, and more where others come near it. */
static double slowest(double a, double b, double c) {
    a *= a * a, b *= b * b, c *= c * c;
    return cbrt(sqrt(a * a + b * b + c * c));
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
    /* A dependent launch fills a multiprocessor before it moves to the next. */
    if (p->options->layout != NIB_DENSE || needs_input_pass(p, &plan->tiling))
        s.tiles = fmax(s.tiles, ctas);
    s.waves = ceil(s.tiles / ctas);
    /* Routing decides how full the last turn is, unless every expert has just one tile. */
    if (experts > 1 && fabs(row_tiles - experts) > 0.3 && load > 2 * ctas)
        s = (share){load + 1.39, load / ctas + 0.647};
    s.early = fmin(1, (s.waves - 1) * ctas / load);
    return s;
}

static double epilogue_time(const gemm_problem *p, const gemm_plan *plan, double rows) {
    const gemm_tiling *t = &plan->tiling;
    if (t->kernel == NIB_KERNEL_STREAM) /* its warps' sums meet in shared memory */
        return (0.000178 * rows + 6.67e-06 * t->block_m * t->warps_k) * t->block_n;
    if (plan->split_k > 1)
        return 8.88e-05 * rows * t->block_n + 0.00329 * t->block_m * plan->split_k;
    if (t->kernel == NIB_KERNEL_WGMMA) { /* what it stages overlaps with the next tile */
        int staged = t->staging_bytes / staged_row_bytes(p, t);
        rows = fmax(rows - staged, 0);
    }
    double each = p->desc->halves ? 0.000119 : 9.56e-05;
    return (t->accumulators ? 4.8e-05 : each) * rows * t->block_n;
}

static double split_time(const gemm_plan *plan) {
    return plan->split_k > 1 ? 0.136 + 0.0364 * plan->split_k : 0;
}

static double setup_time(const gemm_problem *p, const gemm_plan *plan, int64_t m) {
    double time = split_time(plan) + (plan->cluster_n > 1 ? 0.985 : 0);
    if (p->options->layout != NIB_DENSE)
        time += 1.5;
    if (needs_input_pass(p, &plan->tiling))
        time +=
            0.994 + (double)m * (double)p->desc->k / (0.41 * 1e-6 * p->profile->bytes_per_second);
    return time;
}

/* For a block's copying threads to ask for a stage. The stream kernel's take two rows at a time. */
static double issue_time(const gemm_tiling *t, double rows) {
    if (t->kernel == NIB_KERNEL_STREAM)
        return 0.0765 + 0.000164 * ceil(rows / 2) * t->block_k;
    return t->kernel == NIB_KERNEL_WGMMA ? 0.187 : 0;
}

/* From the end of one tile's stores to the start of the next tile's products. */
static double restart_time(const gemm_plan *plan) {
    if (plan->tiling.kernel == NIB_KERNEL_STREAM)
        return 1.03 + split_time(plan);
    bool persistent = uses_tma(&plan->tiling) && plan->split_k == 1;
    return persistent ? 0.0398 : 2.31 + split_time(plan);
}

double estimate_microseconds(const gemm_problem *problem, const gemm_plan *plan, int64_t m) {
    const gemm_tiling *t = &plan->tiling;
    const profile *gpu = problem->profile;
    double n = (double)problem->desc->n, k = (double)problem->desc->k;
    bool tma = uses_tma(t);
    loop_costs c = costs_of(problem, t);
    workload w = workload_of(problem, t->block_m, m);
    if (is_dot(t->kernel))
        return setup_time(problem, plan, m) +
               dot_microseconds(problem, plan, w.row_tiles, w.rows_per_tile);
    double columns = (double)round_up(ceil_div(problem->desc->n, t->block_n), plan->cluster_n);
    double blocks = w.row_tiles * columns * plan->split_k;
    double steps = (double)plan->k_per_split / t->block_k;
    if (OPERAND_BYTES(t->operand) != 1 || t->block_k != 256) /* these skip the end of a stage */
        steps = ceil(steps);
    share s = share_of(problem, plan, w.row_tiles, blocks);
    /* In a single turn, the fullest tile decides. */
    double rows = s.waves == 1 && problem->desc->experts == 1
                      ? fmin((double)max_i64(m, 1), t->block_m)
                      : w.rows_per_tile;

    /* A stage, when the multiprocessor is full of work and when a block has it alone. */
    int warps = t->accumulators ? 8
                : tma           ? t->threads / 32 - 4
                                : (int)max_i64((int64_t)t->warps_n * t->warps_k, 1);
    double weights = t->block_n * t->block_k;
    double tensor =
        weights * mean_height(problem, t, m) * c.tensor * 2e6 * gpu->multiprocessors / gpu->flops;
    double decode = weights * c.decode * 1e-6;
    double stage = sqrt(tensor * tensor + decode * decode) + c.warp * warps;
    if (t->kernel == NIB_KERNEL_WGMMA && t->block_k == 64) /* its batches are half as long */
        stage += 0.00933;
    double lone_stage = c.stage + (tensor * c.lone_tensor + decode * c.lone_decode) * 4 / warps;
    double issue = issue_time(t, rows);

    double epilogue = epilogue_time(problem, plan, rows);
    double gaps = (s.waves - 1) * (epilogue + restart_time(plan));
    if (t->accumulators > 1) /* the next tile starts at once */
        gaps = (s.waves - 1) * fmax(epilogue - steps * stage, 0);
    double w_bytes = stage_weight_bytes(problem, t);
    double x_bytes = (tma ? t->block_m : rows) * stage_row_bytes(t);
    double latency = 1.02 + 1.29 * stage + (w_bytes + x_bytes) * 4.66e-06;
    double refills = fmax(steps - plan->stages, 0) * latency / plan->stages;
    double work =
        fmax(s.tiles * steps * stage + gaps, s.waves * fmax(steps * lone_stage, refills) + gaps);

    double l2_bytes = blocks * steps * (w_bytes + x_bytes / plan->cluster_n);
    double loads =
        steps * fmax(s.tiles * (w_bytes / 4.27e+04 + x_bytes / 1.37e+05), s.waves * issue);
    double memory_bytes = w.experts * (double)problem->packing.slice_bytes +
                          (double)m * (k * OPERAND_BITS(t->operand) / 8 + 2 * n);
    double memory = memory_bytes / (1.19e-06 * gpu->bytes_per_second), last = 1 / s.waves;
    double busy = slowest(work * (1 - last), loads * (1 - last), memory * s.early) +
                  slowest(work * last, loads * last, memory * (1 - s.early));

    busy += l2_bytes * 1.72e-08; /* such traffic draws power, and so lowers the clock */
    double crowding = plan->ctas_per_sm > 1 && s.tiles > 1 ? 0.438 : 0;
    return setup_time(problem, plan, m) + c.start + crowding + busy + 1.21 * stage + epilogue;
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
