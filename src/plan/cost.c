/* The cost model. Times are in microseconds. */
#include "plan/plan.h"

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

/* The largest, and a little more where others come near it: limits overlap imperfectly. */
static double slowest(double a, double b, double c) {
    a *= a, b *= b, c *= c;
    return sqrt(sqrt(a * a + b * b + c * c));
}

double estimate_microseconds(const gemm_problem *problem, const gemm_plan *plan, int64_t m) {
    const gemm_tiling *t = &plan->tiling;
    const profile *gpu = problem->profile;
    workload w = workload_of(problem, t->block_m, m);
    int cluster = plan->split_k * plan->cluster_n;
    double columns = (double)round_up(ceil_div(problem->desc->n, t->block_n), plan->cluster_n);
    double blocks = w.row_tiles * columns * plan->split_k;
    double sms = gpu->multiprocessors * (cluster > 2 && plan->ctas_per_sm == 1 ? 0.91 : 1);
    double per_sm = ceil(blocks / sms), waves = ceil(per_sm / plan->ctas_per_sm);
    double k = (double)plan->k_per_split;
    double weight_bytes = problem->packing.chunk_bytes / 16.0 / problem->packing.chunk_k;
    double sm_macs = gpu->flops / 2e6 / gpu->multiprocessors;

    bool wgmma = t->kernel == NIB_KERNEL_WGMMA;
    double rate = wgmma ? 0.78 * 2 / OPERAND_BYTES(t->operand) : 0.5;
    double decode = wgmma ? 28 : 14;
    double math = t->block_n * k * slowest(t->block_m / rate, decode / 0.78, 0) / sm_macs;
    if (wgmma && t->block_n == 64 && (plan->ctas_per_sm == 1 || per_sm == 1))
        math *= 1.3;
    if (t->kernel == NIB_KERNEL_GENERAL)
        math *= 200;
    double x_rows = wgmma ? (double)t->block_m / plan->cluster_n : w.rows_per_tile;
    double loads = k * (t->block_n * weight_bytes + x_rows * OPERAND_BYTES(t->operand)) / 55e3;
    double memory =
        w.experts * (double)problem->packing.slice_bytes / (0.93e-6 * gpu->bytes_per_second);
    double ending = 0.4 + w.rows_per_tile * t->block_n * (plan->split_k > 1 ? 12e-5 : 3e-5);
    double start = (wgmma ? 2.6 : 1.6) + (cluster > 1 ? 0.4 : 0) + (plan->stages < 3 ? 0.3 : 0);
    return start + slowest(per_sm * math, per_sm * loads, memory) + waves * ending +
           (needs_input_pass(problem, t) ? 1.5 : 0);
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
