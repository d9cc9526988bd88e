/* The cost model. Times are in microseconds. The constants were fitted together to timings of MXFP4
 * on an H100, as bench/sweep.py takes them, so that the first choice is near the fastest. None is a
 * measurement in itself. */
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

/* For MXFP4 on its main route. */
static loop_costs kernel_costs(const gemm_tiling *t) {
    double bits = OPERAND_BITS(t->operand);
    bool wide = OPERAND_BYTES(t->operand) == 2;
    switch (t->kernel) {
    case NIB_KERNEL_WGMMA:
        return wide ? (loop_costs){2.77, 1.06, 10.9, 0.0263, 0.481, 0.912, 0.00212}
                    : (loop_costs){2, 0.55, 8.84, 0.119, 1.45, 1.16, 0.014};
    case NIB_KERNEL_PORTABLE: /* not fitted, nor are the next two */
        return (loop_costs){2.7, 1.5, 13, 0.048, 0.61, 0.59};
    case NIB_KERNEL_SCALED: /* these GPUs add 16-bit products at half rate */
        return (loop_costs){2.7, bits / 24, 6, 0.048, 1, 0.6};
    case NIB_KERNEL_TCGEN05:
        return (loop_costs){3, bits / 16, wide ? 17 : 8, 0.15, 0, 1, 0.0019};
    default:
        return (loop_costs){2.42, 3, 10.7, 0.123, 0.452, 0.275, 0.00216};
    }
}

static loop_costs costs_of(const gemm_problem *p, const gemm_tiling *t) {
    loop_costs c = kernel_costs(t);
    if (t->kernel == NIB_KERNEL_WGMMA && t->block_n == 256) /* a warp has two tiles */
        c.decode *= 1.16;
    if (p->packing.bits == OPERAND_BITS(t->operand)) /* there is nothing to widen */
        c.decode /= 3;
    else if (OPERAND_BYTES(p->packing.placement) != OPERAND_BYTES(t->operand))
        c.decode *= 1.64;                        /* the bits were placed for another route */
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
    s.waves = ceil(s.tiles / ctas);
    /* A dependent launch can fill one multiprocessor while another stands idle. */
    if (p->options->layout != NIB_DENSE || needs_input_pass(p, &plan->tiling))
        s.tiles += 0.3 * fmax(ctas - s.tiles, 0);
    /* Routing decides how full the last turn is, unless every expert has just one tile. */
    const double extra_tiles = 1.39, extra_waves = 0.647;
    if (experts > 1 && fabs(row_tiles - experts) > 0.3 && load > 2 * ctas)
        s = (share){load + extra_tiles, load / ctas + extra_waves};
    s.early = fmin(1, (s.waves - 1) * ctas / load);
    return s;
}

static double epilogue_time(const gemm_problem *p, const gemm_plan *plan, double rows) {
    const gemm_tiling *t = &plan->tiling;
    if (t->kernel == NIB_KERNEL_STREAM) { /* its warps' sums meet in shared memory */
        const double per_output = 1.78e-4, per_partial_sum = 6.67e-6;
        return (per_output * rows + per_partial_sum * t->block_m * t->warps_k) * t->block_n;
    }
    if (plan->split_k > 1) {
        const double per_output = 8.88e-5, per_partial_row = 3.29e-3;
        return per_output * rows * t->block_n + per_partial_row * t->block_m * plan->split_k;
    }
    if (t->kernel == NIB_KERNEL_WGMMA) { /* what it stages overlaps with the next tile */
        int staged = t->staging_bytes / staged_row_bytes(p, t);
        rows = fmax(rows - staged, 0);
    }
    double per_output = t->accumulators ? 4.8e-5 : p->desc->halves ? 1.19e-4 : 9.56e-5;
    return per_output * rows * t->block_n;
}

static double split_time(const gemm_plan *plan) {
    const double cluster_start = 0.136, per_block = 0.0364;
    return plan->split_k > 1 ? cluster_start + per_block * plan->split_k : 0;
}

static double setup_time(const gemm_problem *p, const gemm_plan *plan, int64_t m) {
    const double pairing = 0.985, routing = 1.5, pass_start = 0.994;
    double pass_rate = 0.41 * 1e-6 * p->profile->bytes_per_second; /* elements per microsecond */
    double time = split_time(plan) + (plan->cluster_n > 1 ? pairing : 0);
    if (p->options->layout != NIB_DENSE)
        time += routing;
    if (needs_input_pass(p, &plan->tiling))
        time += pass_start + (double)m * (double)p->desc->k / pass_rate;
    return time;
}

/* For a block's copying threads to ask for a stage. The stream kernel's take two rows at a time. */
static double issue_time(const gemm_tiling *t, double rows) {
    const double by_tma = 0.187, by_threads = 0.0765, per_column = 1.64e-4;
    if (t->kernel == NIB_KERNEL_STREAM)
        return by_threads + per_column * ceil(rows / 2) * t->block_k;
    return t->kernel == NIB_KERNEL_WGMMA ? by_tma : 0;
}

/* From the end of one tile's stores to the start of the next tile's products. */
static double restart_time(const gemm_plan *plan) {
    const double same_block = 0.0398;
    double new_block = plan->tiling.kernel == NIB_KERNEL_STREAM ? 1.03 : 2.31;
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
    double full = sqrt(tensor * tensor + decode * decode) + c->warp * warps;
    if (t->kernel == NIB_KERNEL_WGMMA && t->block_k == 64) /* its batches are half as long */
        full += 0.00933;
    double lone = c->stage + (tensor * c->lone_tensor + decode * c->lone_decode) * 4 / warps;
    return (stage_times){full, lone};
}

/* From one refill of a stage to the next. */
static double round_trip_time(const gemm_tiling *t, double stage, double bytes) {
    const double latency = 1.02, per_byte = 4.66e-6;
    double stages_held = t->kernel == NIB_KERNEL_WGMMA ? 1.7 : 1.29; /* it reads ahead */
    return latency + stages_held * stage + bytes * per_byte;
}

/* For one multiprocessor to receive a stage. Activations come from L2. */
static double load_time(double w_bytes, double x_bytes) {
    const double w_rate = 4.27e4, x_rate = 1.37e5; /* bytes per microsecond */
    return w_bytes / w_rate + x_bytes / x_rate;
}

/* To move each active expert's weights, X and Y once. */
static double memory_time(const gemm_problem *p, const gemm_tiling *t, double experts, int64_t m) {
    double n = (double)p->desc->n, k = (double)p->desc->k;
    double bytes = experts * (double)p->packing.slice_bytes +
                   (double)m * (k * OPERAND_BITS(t->operand) / 8 + 2 * n);
    return bytes / (1.19e-6 * p->profile->bytes_per_second);
}

double estimate_microseconds(const gemm_problem *problem, const gemm_plan *plan, int64_t m) {
    const gemm_tiling *t = &plan->tiling;
    workload w = workload_of(problem, t->block_m, m);
    if (is_dot(t->kernel))
        return setup_time(problem, plan, m) +
               dot_microseconds(problem, plan, w.row_tiles, w.rows_per_tile);
    double columns = (double)round_up(ceil_div(problem->desc->n, t->block_n), plan->cluster_n);
    double blocks = w.row_tiles * columns * plan->split_k;
    double steps = (double)plan->k_per_split / t->block_k;
    if (t->kernel != NIB_KERNEL_WGMMA) /* which skips the end of a stage */
        steps = ceil(steps);
    share s = share_of(problem, plan, w.row_tiles, blocks);
    /* In a single turn, the fullest tile decides. */
    double rows = s.waves == 1 && problem->desc->experts == 1
                      ? fmin((double)max_i64(m, 1), t->block_m)
                      : w.rows_per_tile;

    loop_costs c = costs_of(problem, t);
    stage_times stage = stage_times_of(problem, t, &c, m);
    double epilogue = epilogue_time(problem, plan, rows);
    double gaps = (s.waves - 1) * (epilogue + restart_time(plan));
    if (t->accumulators > 1) /* the next tile starts at once */
        gaps = (s.waves - 1) * fmax(epilogue - steps * stage.full, 0);
    double w_bytes = stage_weight_bytes(problem, t);
    bool whole_tiles = t->accumulators || (uses_tma(t) && problem->desc->experts > 1);
    double x_bytes = (whole_tiles ? t->block_m : rows) * stage_row_bytes(t);
    double refills = fmax(steps - plan->stages, 0) *
                     round_trip_time(t, stage.full, w_bytes + x_bytes) / plan->stages;
    double work = fmax(s.tiles * steps * stage.full + gaps,
                       s.waves * fmax(steps * stage.lone, refills) + gaps);
    double loads =
        steps * fmax(s.tiles * load_time(w_bytes, x_bytes), s.waves * issue_time(t, rows));
    double memory = memory_time(problem, t, w.experts, m), last = 1 / s.waves;
    double busy = slowest(work * (1 - last), loads * (1 - last), memory * s.early) +
                  slowest(work * last, loads * last, memory * (1 - s.early));

    const double per_l2_byte = 1.72e-8; /* such traffic draws power, and so lowers the clock */
    busy += blocks * steps * (w_bytes + x_bytes / plan->cluster_n) * per_l2_byte;
    double crowding = plan->ctas_per_sm > 1 && s.tiles > 1 ? 0.438 : 0;
    double drain = 1.21 * stage.full;
    return setup_time(problem, plan, m) + c.start + crowding + busy + drain + epilogue;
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
