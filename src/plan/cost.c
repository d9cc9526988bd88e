/* The cost model. Times are in microseconds. The constants were fitted to timings of MXFP4 on an
 * H100, as bench/sweep.py takes them, so that the first choice is near the fastest. */
#include "plan/tiling.h"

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

/* A main loop's costs. Those per weight are in picoseconds of one multiprocessor. */
typedef struct loop_costs {
    double start;
    double tensor;      /* as a multiple of the nominal 16-bit time */
    double decode;      /* per weight */
    double stage;       /* for one warp to pass through a stage's barriers */
    double lone_tensor; /* the shares of those two that a warp cannot overlap with its own work */
    double lone_decode;
} loop_costs;

static loop_costs costs_of(const gemm_problem *p, const gemm_tiling *t) {
    const loop_costs mma = {2.7, 4, 13, 0.048, 0.61, 0.59};
    const loop_costs wgmma16 = {2.5, 0.936, 17, 0.083, 0.47, 0.63};
    const loop_costs wgmma8 = {2.5, 0.63, 11, 0.083, 1.54, 1.23};
    loop_costs c = t->kernel != NIB_KERNEL_WGMMA    ? mma
                   : OPERAND_BYTES(t->operand) == 2 ? wgmma16
                                                    : wgmma8;
    if (t->kernel == NIB_KERNEL_PORTABLE)
        c.tensor = 1.5;                 /* not fitted, nor are the next two */
    if (t->kernel == NIB_KERNEL_SCALED) /* these GPUs add 16-bit products at half rate */
        c = (loop_costs){mma.start, OPERAND_BITS(t->operand) / 24.0, 6, mma.stage, 1, 0.6};
    if (t->kernel == NIB_KERNEL_TCGEN05)
        c = (loop_costs){
            3, OPERAND_BITS(t->operand) / 16.0, OPERAND_BYTES(t->operand) == 2 ? 17 : 8, 0.15, 0,
            1};
    if (p->packing.bits == OPERAND_BITS(t->operand))
        c.decode /= 3;
    else if (OPERAND_BYTES(p->packing.placement) != OPERAND_BYTES(t->operand))
        c.decode *= 1.19;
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
    /* Clusters of more than two cannot use every multiprocessor. */
    double load = blocks / (p->profile->multiprocessors * (plan->split_k > 2 ? 0.91 : 1));
    double ctas = plan->ctas_per_sm, experts = p->desc->experts;
    share s = {ceil(load)};
    /* A dependent launch fills a multiprocessor before it moves to the next. */
    if (p->options->layout != NIB_DENSE || needs_input_pass(p, &plan->tiling))
        s.tiles = fmax(s.tiles, ctas);
    s.waves = ceil(s.tiles / ctas);
    /* Routing decides how full the last turn is, unless every expert has just one tile. */
    if (experts > 1 && fabs(row_tiles - experts) > 0.3 && load > 2 * ctas)
        s = (share){load + 0.75, load / ctas + 0.75};
    s.early = fmin(1, (s.waves - 1) * ctas / load);
    return s;
}

static double epilogue_time(const gemm_problem *p, const gemm_plan *plan, double rows) {
    const double direct = 8.5e-05, staged = 4.8e-05;
    double each = p->desc->halves ? 0.00013 : direct;
    if (plan->split_k > 1)
        each = 0.00015;
    else if (plan->tiling.staging_bytes)
        each = p->desc->experts > 1 ? (direct + staged) / 2 : staged;
    return each * rows * plan->tiling.block_n;
}

static const double split_time = 0.29;

static double setup_time(const gemm_problem *p, const gemm_plan *plan, int64_t m) {
    double time = (plan->split_k > 1 ? split_time : 0) + (plan->cluster_n > 1 ? 0.31 : 0);
    if (p->options->layout != NIB_DENSE)
        time += 1.5;
    if (needs_input_pass(p, &plan->tiling))
        time +=
            0.994 + (double)m * (double)p->desc->k / (0.41 * 1e-6 * p->profile->bytes_per_second);
    return time;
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

    /* A stage, when the multiprocessor is full of work and when a block has it alone. */
    int warps = t->accumulators ? 8
                : tma           ? t->threads / 32 - 4
                                : (int)max_i64((int64_t)t->warps_n * t->warps_k, 1);
    double weights = t->block_n * t->block_k;
    double tensor = weights * t->block_m * c.tensor * 2e6 * gpu->multiprocessors / gpu->flops;
    double decode = weights * c.decode * 1e-6;
    double stage = sqrt(tensor * tensor + decode * decode) + (tma ? 0.0019 * warps : 0);
    double lone_stage = c.stage + (tensor * c.lone_tensor + decode * c.lone_decode) * 4 / warps;

    double epilogue = epilogue_time(problem, plan, w.rows_per_tile);
    double restart = tma && plan->split_k == 1 ? 0.26 : 1.77;
    double gaps = (s.waves - 1) * (epilogue + restart + (plan->split_k > 1 ? split_time : 0));
    if (t->accumulators > 1) /* the next tile starts at once */
        gaps = (s.waves - 1) * fmax(epilogue - steps * stage, 0);
    double refills = fmax(steps - plan->stages, 0) * (1.08 + stage) / plan->stages;
    double work = fmax(s.tiles * steps * stage + gaps * (plan->ctas_per_sm > 1 ? 0.43 : 1),
                       s.waves * fmax(steps * lone_stage, refills) + gaps);

    double w_bytes = stage_weight_bytes(problem, t);
    double x_bytes = (tma ? t->block_m : w.rows_per_tile) * stage_row_bytes(t);
    double l2_bytes = blocks * steps * (w_bytes + x_bytes / plan->cluster_n);
    double loads = s.tiles * steps * (w_bytes + x_bytes) / 90000;
    double memory_bytes = w.experts * (double)problem->packing.slice_bytes +
                          (double)m * (k * OPERAND_BITS(t->operand) / 8 + 2 * n);
    double memory = memory_bytes / (1.06e-6 * gpu->bytes_per_second), last = 1 / s.waves;
    double busy = slowest(work * (1 - last), loads * (1 - last), memory * s.early) +
                  slowest(work * last, loads * last, memory * (1 - s.early));

    if (tma && plan->stages == 2) /* one is held until the next has begun */
        busy *= 1.03;

    /* Long kernels, and traffic from L2, draw power and so lower the clock. */
    busy += busy * 0.06 * busy / (busy + 100) + l2_bytes * 9.8e-09;
    return setup_time(problem, plan, m) + c.start + busy + 1.04 * stage + epilogue;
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
