#include "plan/schedule.h"

#include <math.h>
#include <stdlib.h>

/* Buckets are `step` rows apart up to `end`. */
static const struct {
    int64_t end, step;
} spans[] = {{8, 2}, {32, 8}, {256, 16}, {2048, 32}, {8192, 128}, {32768, 1024}, {131072, 8192}};

int bucket_of(int64_t m) {
    int64_t bucket = 0, start = 0;
    for (int i = 0; i < NIB_COUNT(spans) && m > start; start = spans[i++].end)
        bucket += ceil_div(min_i64(m, spans[i].end) - start, spans[i].step);
    return (int)max_i64(bucket - 1, 0);
}

int64_t bucket_rows(int bucket) {
    int64_t rows = 0, left = bucket + 1;
    for (int i = 0; i < NIB_COUNT(spans); i++) {
        int64_t steps = min_i64(left, (spans[i].end - rows) / spans[i].step);
        rows += steps * spans[i].step;
        left -= steps;
        if (left == 0)
            break;
    }
    return rows;
}

bool same_kernel(const gemm_plan *a, const gemm_plan *b) {
    const gemm_tiling *s = &a->tiling, *t = &b->tiling;
    return s->family == t->family && s->block_m == t->block_m && s->block_n == t->block_n &&
           s->block_k == t->block_k && (!s->family->compiles_stages || a->stages == b->stages);
}

/* So short that a measured plan beats any estimate. */
static const double TUNED_MICROSECONDS = 1e-9;

/* For a plan that is to be taken only if the options leave no other. */
static const double LAST_RESORT = 1e3;

/* One kernel's best plan in each bucket. */
typedef struct contender {
    const gemm_plan *best[BUCKETS];
    double microseconds[BUCKETS];
} contender;

/* Most plans split K, so leaving these out saves much of the time to plan. A split in
 * memory is kept for tiles that do not fill the GPU once, which bounds its workspace. */
static bool splits_in_vain(const gemm_problem *problem, const gemm_plan *plan, int64_t rows) {
    const gemm_tiling *t = &plan->tiling;
    int64_t whole_area = rows * problem->desc->n, tile_area = (int64_t)t->block_m * t->block_n;
    int waves = splits_in_memory(plan) ? 1 : 3;
    return plan->split_k > 1 && whole_area > waves * tile_area * problem->profile->multiprocessors;
}

static int find_contenders(const gemm_problem *problem, const plan_list *list,
                           const gemm_plan *const tuned[BUCKETS], int buckets,
                           contender *contenders) {
    int64_t rows[BUCKETS];
    for (int bucket = 0; bucket < buckets; bucket++)
        rows[bucket] = bucket_rows(bucket);
    int count = 0;
    for (int i = 0; i < list->count; i++) {
        bool first = i == 0 || !same_kernel(&list->plans[i], &list->plans[i - 1]);
        count += first;
        contender *c = &contenders[count - 1];
        for (int bucket = 0; bucket < buckets; bucket++) {
            bool is_tuned = tuned[bucket] == &list->plans[i];
            bool in_vain = !is_tuned && splits_in_vain(problem, &list->plans[i], rows[bucket]);
            if (in_vain && !first)
                continue;
            double time = is_tuned ? TUNED_MICROSECONDS
                                   : estimate_microseconds(problem, &list->plans[i], rows[bucket]);
            if (in_vain && splits_in_memory(&list->plans[i]))
                time *= LAST_RESORT;
            if (first || time < c->microseconds[bucket]) {
                c->best[bucket] = &list->plans[i];
                c->microseconds[bucket] = time;
            }
        }
    }
    return count;
}

/* Every doubling of M counts alike, and powers of two, which engines favour, a little more. */
static double weight_of(int bucket) {
    int64_t rows = bucket_rows(bucket);
    double width = bucket ? 1 - (double)bucket_rows(bucket - 1) / (double)rows : 1;
    return rows & (rows - 1) ? width : width + 0.2;
}

static double gain_of(const contender *c, const plan_schedule *s) {
    double gain = 0;
    for (int bucket = 0; bucket < s->bucket_count; bucket++) {
        double ratio = s->plans[bucket].microseconds / c->microseconds[bucket];
        if (ratio > 1)
            gain += log(ratio) * weight_of(bucket);
    }
    return gain;
}

/* Later choices can take every bucket from an earlier one, so variants are counted afresh. */
static void count_variants(plan_schedule *s) {
    s->variant_count = 0;
    for (int bucket = 0; bucket < s->bucket_count; bucket++) {
        int variant = 0;
        while (variant < s->variant_count && !same_kernel(&s->variants[variant], &s->plans[bucket]))
            variant++;
        if (variant == s->variant_count)
            s->variants[s->variant_count++] = s->plans[bucket];
        s->variant_of[bucket] = variant;
    }
}

static void adopt(plan_schedule *s, const contender *c) {
    for (int bucket = 0; bucket < s->bucket_count; bucket++) {
        if (c->microseconds[bucket] < s->plans[bucket].microseconds) {
            s->plans[bucket] = *c->best[bucket];
            s->plans[bucket].microseconds = c->microseconds[bucket];
            s->tuned[bucket] = c->microseconds[bucket] == TUNED_MICROSECONDS;
        }
    }
    count_variants(s);
}

nib_status schedule_make(const gemm_problem *problem, const plan_list *list,
                         const gemm_plan *const tuned[BUCKETS], plan_schedule *schedule) {
    contender *contenders = calloc((size_t)list->count, sizeof *contenders);
    CHECK_ALLOCATED(contenders);
    int64_t max_m = problem->options->max_m;
    schedule->bucket_count = max_m ? bucket_of(max_m) + 1 : BUCKETS;
    schedule->variant_count = 0;
    for (int bucket = 0; bucket < schedule->bucket_count; bucket++)
        schedule->plans[bucket].microseconds = 1e30;

    int count = find_contenders(problem, list, tuned, schedule->bucket_count, contenders);
    while (schedule->variant_count < MAX_VARIANTS) {
        const contender *best = NULL;
        double most = 0.002; /* less is not worth a compile */
        for (int i = 0; i < count; i++) {
            double gain = gain_of(&contenders[i], schedule);
            if (gain > most) {
                most = gain;
                best = &contenders[i];
            }
        }
        if (!best)
            break;
        adopt(schedule, best);
    }
    free(contenders);
    schedule->most_partial_rows = 0;
    for (int bucket = 0; bucket < schedule->bucket_count; bucket++)
        schedule->most_partial_rows =
            max_i64(schedule->most_partial_rows,
                    partial_rows(&schedule->plans[bucket], bucket_rows(bucket)));
    return NIB_OK;
}
