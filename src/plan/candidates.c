/* Lists the legal plans. A constraint takes the place of the usual values for its dimension. */
#include "format/format.h"
#include "plan/plan.h"

#include <stdio.h>
#include <stdlib.h>

enum { MAX_PLANS = 4096, MAX_CLUSTER = 8, SPLIT_UNIT = 256, SMEM_RESERVED = 1024 };

/* For each multiprocessor: enough to keep memory busy. Any more arrives out of order, and leaves a
 * backlog to multiply at the end. */
enum { WEIGHT_BYTES_IN_FLIGHT = 68 * 1024 };

/* Lists end with 0. */
typedef struct family {
    nib_kernel kernel;
    int block_m[11], block_n[8], block_k[4], split_k[7], cluster_n[3];
} family;

static const family families[] = {
    {NIB_KERNEL_STREAM,
     {8, 16, 32},
     {16, 32, 64, 96, 128, 192, 224},
     {256, 512},
     {1, 2, 3, 4},
     {1}},
    {NIB_KERNEL_WGMMA,
     {16, 32, 48, 64, 96, 128, 160, 176, 192, 256},
     {64, 128, 192, 256},
     {64, 128, 256},
     {1, 2, 3, 4, 6, 8},
     {1, 2}},
    {NIB_KERNEL_TCGEN05, {16, 32, 64, 96, 128, 192, 256}, {128, 256}, {64, 128, 256}, {1}, {1}},
    {NIB_KERNEL_SCALED, {8, 16, 32, 64, 128}, {32, 64, 128, 256}, {128, 256, 1024}, {1}, {1}},
    {NIB_KERNEL_PORTABLE, {8, 16, 32, 64, 96}, {32, 64, 128, 256}, {64, 128, 512}, {1}, {1}},
    {NIB_KERNEL_DOT, {8}, {16, 32, 64}, {256, 512, 1024}, {1}, {1}},
    {NIB_KERNEL_DOT_TILED, {16, 32, 64}, {32, 64, 128, 256}, {64, 128, 256}, {1}, {1}},
    {NIB_KERNEL_GENERAL, {8}, {64}, {64}, {1}, {1}},
};

typedef struct search {
    const gemm_problem *problem;
    plan_list *list;
    /* Why the candidate that came nearest to being legal was not. */
    int depth;
    char reason[512];
} search;

static bool passes(search *s, int depth, nib_status status) {
    if (status != NIB_OK && depth > s->depth) {
        s->depth = depth;
        snprintf(s->reason, sizeof s->reason, "%s", nib_last_error());
    }
    return status == NIB_OK;
}

/* The `index`th value to try, or 0 after the last. */
static int choice(const int *usual, int constraint, int index) {
    return !constraint ? usual[index] : index == 0 ? constraint : 0;
}

static const char *route_name(int operand) {
    static const char *const names[] = {"f32", "bf16", "f16", "fp8", "fp8", "int8", "fp4", "mxfp8"};
    return names[operand];
}

/* The targets that have the kernel's instructions, or NULL if this is one. */
static const char *missing_target(nib_kernel kernel, nib_target target) {
    switch (kernel) {
    case NIB_KERNEL_STREAM:
        return target == NIB_SM90 || has_tensor_memory(target) ? NULL : "sm90, sm100 or sm103";
    case NIB_KERNEL_WGMMA:
        return target == NIB_SM90 ? NULL : "sm90";
    case NIB_KERNEL_TCGEN05:
        return has_tensor_memory(target) ? NULL : "sm100 or sm103";
    case NIB_KERNEL_SCALED:
        return target >= NIB_SM120 ? NULL : "sm120 or sm121";
    case NIB_KERNEL_PORTABLE:
        return target >= NIB_SM75 ? NULL : "sm75 or later";
    default:
        return NULL;
    }
}

static nib_status check_native(const gemm_problem *p, nib_kernel kernel, int operand) {
    const char *reason = NULL;
    if (p->options->no_native)
        reason = "no_native is set";
    else if (p->desc->acts.format == NIB_INT8 || p->desc->acts.format == NIB_INT4)
        reason = "integer activations keep to the portable kernel";
    else if (kernel == NIB_KERNEL_SCALED && !OPERAND_IS_SCALED(operand))
        reason = "it takes only block-scaled pairs, with K a multiple of 32 and a range up to 60";
    if (!reason)
        return NIB_OK;
    return nib_set_error(NIB_ERROR_UNSUPPORTED, "the %s kernel cannot be used on %s: %s",
                         nib_kernel_name(kernel), nib_target_name(p->desc->target), reason);
}

static nib_status check_dot(const gemm_problem *p, const char *name) {
    if (p->desc->acts.format != NIB_Q8_1)
        return nib_set_error(NIB_ERROR_UNSUPPORTED, "the %s kernel takes q8_1 activations, not %s",
                             name, nib_format_name(p->desc->acts.format));
    if (p->packing.column_order_offset)
        return nib_set_error(NIB_ERROR_UNSUPPORTED,
                             "the %s kernel cannot take a column order, which splits q8_1's blocks",
                             name);
    return NIB_OK;
}

static nib_status check_route(const gemm_problem *p, nib_kernel kernel, int operand) {
    const char *name = nib_kernel_name(kernel);
    nib_target target = p->desc->target;
    if (is_dot(kernel))
        return check_dot(p, name);
    if (p->options->vmad)
        return nib_set_error(NIB_ERROR_UNSUPPORTED,
                             "vmad is set, and only the dot kernels, on q8_1 activations, have it");
    if (kernel == NIB_KERNEL_GENERAL)
        return NIB_OK;
    if (missing_target(kernel, target))
        return nib_set_error(NIB_ERROR_UNSUPPORTED, "the %s kernel needs %s, not %s", name,
                             missing_target(kernel, target), nib_target_name(target));
    if (is_native(target, kernel))
        NIB_TRY(check_native(p, kernel, operand));
    if (operand == OPERAND_BF16 && target < NIB_SM80)
        return nib_set_error(NIB_ERROR_UNSUPPORTED, "%s has no bf16 tensor cores; use f16",
                             nib_target_name(target));
    if (p->packing.column_order_offset && p->desc->experts > 1)
        return nib_set_error(NIB_ERROR_UNSUPPORTED,
                             "the %s kernel cannot give each expert its own column order", name);
    if (p->options->range > operand_range(p->desc, operand))
        return nib_set_error(NIB_ERROR_UNSUPPORTED,
                             "the weights need range %d, and the %s kernel's %s route holds %d",
                             p->options->range, name, route_name(operand),
                             operand_range(p->desc, operand));
    return NIB_OK;
}

static int operand_for(const gemm_problem *p, nib_kernel kernel) {
    int main = p->packing.placement;
    if (kernel == NIB_KERNEL_GENERAL)
        return format_is_float(p->desc->acts.format) ? wide_operand(p->desc) : OPERAND_F32;
    if (p->desc->acts.format == NIB_Q8_1) /* tensor cores cannot afford a scale every 32 columns */
        return is_dot(kernel) ? main : wide_operand(p->desc);
    bool allowed = (!p->options->exact || main == OPERAND_S8 || OPERAND_IS_SCALED(main)) &&
                   p->options->range <= operand_range(p->desc, main);
    bool wide_only = kernel == NIB_KERNEL_STREAM || kernel == NIB_KERNEL_PORTABLE;
    return allowed && !wide_only ? main : wide_operand(p->desc);
}

static bool is_hopper(const gemm_tiling *t) {
    return t->kernel == NIB_KERNEL_STREAM || t->kernel == NIB_KERNEL_WGMMA;
}

static nib_status check_cluster(const gemm_problem *p, gemm_plan *c) {
    nib_kernel kernel = c->tiling.kernel;
    const char *name = nib_kernel_name(kernel);
    int most_split = is_hopper(&c->tiling) ? MAX_CLUSTER : 1;
    int most_shared = kernel == NIB_KERNEL_WGMMA && c->split_k == 1 ? 2 : 1;
    if (c->split_k > most_split)
        return nib_set_error(NIB_ERROR_UNSUPPORTED,
                             "split_k is %d, and the %s kernel's limit is %d", c->split_k, name,
                             most_split);
    if (c->cluster_n > most_shared)
        return nib_set_error(NIB_ERROR_UNSUPPORTED,
                             "cluster_n is %d, and the %s kernel's limit with split_k %d is %d",
                             c->cluster_n, name, c->split_k, most_shared);
    if (c->split_k > 2 && p->options->batch_invariant)
        return nib_set_error(NIB_ERROR_UNSUPPORTED, "split_k is %d, and batch_invariant allows 2",
                             c->split_k);
    int tiles = c->tiling.block_n / 16, groups = c->tiling.block_m / 8;
    c->split_share =
        (int)(kernel == NIB_KERNEL_WGMMA ? tiles * ceil_div(groups, c->split_k)
                                         : ceil_div((int64_t)tiles * groups, c->split_k));
    int64_t k = p->desc->k;
    c->k_per_split =
        c->split_k == 1 ? round_up(k, 64) : round_up(ceil_div(k, c->split_k), SPLIT_UNIT);
    if (c->k_per_split * (c->split_k - 1) >= k)
        return nib_set_error(
            NIB_ERROR_UNSUPPORTED,
            "split_k is %d, but K = %lld in runs of %d columns leaves a part empty", c->split_k,
            (long long)k, SPLIT_UNIT);
    if (kernel == NIB_KERNEL_STREAM && ceil_div(p->desc->n, c->tiling.block_n) > MAX_GRID_Y)
        return nib_set_error(NIB_ERROR_UNSUPPORTED,
                             "N needs more than the stream kernel's %d tiles", MAX_GRID_Y);
    return NIB_OK;
}

static int smem_for_ctas(const profile *gpu, int ctas) {
    int reserved = gpu->target >= NIB_SM80 ? SMEM_RESERVED : 0;
    return (int)min_i64(gpu->smem_per_block, gpu->smem_per_sm / ctas - reserved);
}

/* Output staging, or else the inbox for the other blocks' partial sums. */
static int spare_bytes(const gemm_plan *c) {
    return c->split_k == 1 ? c->tiling.staging_bytes : (c->split_k - 1) * c->split_share * 512;
}

/* For each of `ctas` blocks on a multiprocessor. */
static int useful_stages(const gemm_problem *p, const gemm_plan *c, int ctas) {
    const gemm_tiling *t = &c->tiling;
    if (is_dot(t->kernel))
        return 2;
    if (uses_pipeline(t))
        return p->desc->target < NIB_SM80 ? 2 : 4;
    if (t->kernel ==
        NIB_KERNEL_TCGEN05) /* a stage is held while it is decoded, and then multiplied */
        return MAX_STAGES;
    int64_t useful = max_i64(3, ceil_div(WEIGHT_BYTES_IN_FLIGHT / ctas, stage_weight_bytes(p, t)));
    if (t->kernel == NIB_KERNEL_STREAM)
        useful = min_i64(useful, max_i64(2, ceil_div(c->k_per_split, t->block_k)));
    return (int)min_i64(useful, MAX_STAGES);
}

static nib_status fit_stages(const gemm_problem *p, gemm_plan *c) {
    const gemm_tiling *t = &c->tiling;
    bool general = t->kernel == NIB_KERNEL_GENERAL;
    int least = general ? 1 : 2, most = general ? 1 : is_dot(t->kernel) ? 2 : MAX_STAGES;
    if (c->stages < least || c->stages > most)
        return nib_set_error(NIB_ERROR_UNSUPPORTED,
                             "stages is %d, and the %s kernel takes %d to %d", c->stages,
                             nib_kernel_name(t->kernel), least, most);
    c->spare_offset =
        t->header_bytes + (int)max_i64((int64_t)c->stages * t->stage_bytes, t->partial_bytes);
    c->smem_bytes = c->spare_offset + spare_bytes(c);
    if (c->smem_bytes > p->profile->smem_per_block)
        return nib_set_error(NIB_ERROR_UNSUPPORTED,
                             "the %s kernel with block_m %d, block_n %d, block_k %d and %d stages "
                             "needs %d bytes of shared memory, and the limit is %d",
                             nib_kernel_name(t->kernel), t->block_m, t->block_n, t->block_k,
                             c->stages, c->smem_bytes, p->profile->smem_per_block);
    c->ctas_per_sm = t->most_ctas_per_sm;
    while (c->smem_bytes > smem_for_ctas(p->profile, c->ctas_per_sm))
        c->ctas_per_sm--;
    /* A ring deep enough for a whole multiprocessor claims it. Under a dependent launch two blocks
     * would otherwise share one while another stood idle. */
    if (is_hopper(t) && c->stages > useful_stages(p, c, 2))
        c->ctas_per_sm = 1;
    if ((is_hopper(t) || t->tmem_columns) && c->ctas_per_sm == 1)
        c->smem_bytes = (int)max_i64(c->smem_bytes, smem_for_ctas(p->profile, 2) + SMEM_RESERVED);
    return NIB_OK;
}

/* As many as fit beside `ctas` - 1 other blocks, and are of use. */
static int usual_stages(const gemm_problem *p, const gemm_plan *c, int ctas) {
    const gemm_tiling *t = &c->tiling;
    if (t->kernel == NIB_KERNEL_GENERAL)
        return 1;
    int room = smem_for_ctas(p->profile, ctas) - t->header_bytes - spare_bytes(c);
    return (int)max_i64(2, min_i64(useful_stages(p, c, ctas), room / t->stage_bytes));
}

static void add_stages(search *s, gemm_plan candidate) {
    int previous = 0, wanted = s->problem->options->stages;
    for (int ctas = 1; ctas <= candidate.tiling.most_ctas_per_sm; ctas++) {
        candidate.stages = wanted ? wanted : usual_stages(s->problem, &candidate, ctas);
        if (candidate.stages != previous && passes(s, 5, fit_stages(s->problem, &candidate)) &&
            candidate.ctas_per_sm >= ctas && s->list->count < MAX_PLANS)
            s->list->plans[s->list->count++] = candidate;
        previous = candidate.stages;
    }
}

static void add_clusters(search *s, const family *f, const gemm_tiling *t, const nib_options *o) {
    gemm_plan c = {.tiling = *t};
    for (int i = 0; (c.split_k = choice(f->split_k, o->split_k, i)); i++)
        for (int j = 0; (c.cluster_n = choice(f->cluster_n, o->cluster_n, j)); j++)
            if (passes(s, 4, check_cluster(s->problem, &c)))
                add_stages(s, c);
}

/* A row's bits follow from the order of its sums, so that is fixed here whatever M. */
static nib_options batch_invariant(const gemm_problem *p, nib_kernel kernel) {
    nib_options o = *p->options;
    /* A narrow, deep layer has too few tiles for few rows, and loses little by a split with many.
     */
    bool deep = p->desc->experts == 1 && p->desc->k >= max_i64(3 * p->desc->n, 2048);
    if (!o.split_k)
        o.split_k = deep && kernel == NIB_KERNEL_WGMMA && o.cluster_n < 2 ? 2 : 1;
    if (kernel == NIB_KERNEL_STREAM && !o.block_n)
        o.block_n = 64;
    if ((kernel == NIB_KERNEL_STREAM || is_dot(kernel)) && !o.block_k)
        o.block_k = 256;
    return o;
}

static void add_family(search *s, const family *f) {
    const gemm_problem *p = s->problem;
    nib_options o = p->options->batch_invariant ? batch_invariant(p, f->kernel) : *p->options;
    gemm_tiling shape = {.kernel = f->kernel, .operand = operand_for(p, f->kernel)};
    if (!passes(s, 1, check_route(p, f->kernel, shape.operand)))
        return;
    for (int i = 0; (shape.block_m = choice(f->block_m, o.block_m, i)); i++)
        for (int j = 0; (shape.block_n = choice(f->block_n, o.block_n, j)); j++)
            for (int l = 0; (shape.block_k = choice(f->block_k, o.block_k, l)); l++) {
                gemm_tiling t = shape;
                nib_status status = tiling_complete(p, &t);
                if (passes(s, t.threads ? 3 : 2, status)) /* it has threads if its shape exists */
                    add_clusters(s, f, &t, &o);
            }
}

static bool same_loop(nib_kernel a, nib_kernel b) { return a == b || (is_dot(a) && is_dot(b)); }

/* Keeps the plans that sum in one order: those for many rows if there are any, and else the first
 * kernel's. */
static void keep_one_order(plan_list *list) {
    gemm_tiling chosen = list->plans[0].tiling;
    for (int i = 0; i < list->count; i++) {
        const gemm_tiling *t = &list->plans[i].tiling;
        if (uses_tma(t) || (t->kernel == chosen.kernel && t->warps_k < chosen.warps_k))
            chosen = *t;
    }
    int kept = 0;
    for (int i = 0; i < list->count; i++) {
        const gemm_tiling *t = &list->plans[i].tiling;
        if (same_loop(t->kernel, chosen.kernel) && t->warps_k == chosen.warps_k)
            list->plans[kept++] = list->plans[i];
    }
    list->count = kept;
}

nib_status plans_list(const gemm_problem *problem, plan_list *list) {
    *list = (plan_list){malloc(MAX_PLANS * sizeof(gemm_plan)), 0};
    if (!list->plans)
        return nib_set_error(NIB_ERROR_MEMORY, "out of memory while planning");
    search s = {problem, list, 0, "the cpu kernel does not run on a GPU"};
    nib_kernel wanted = problem->options->kernel;
    for (int i = 0; i < NIB_COUNT(families); i++) {
        nib_kernel kernel = families[i].kernel;
        bool unserved = list->count == 0 || same_loop(kernel, list->plans[0].tiling.kernel);
        if (wanted ? kernel == wanted : !is_fallback(kernel) || unserved)
            add_family(&s, &families[i]);
    }
    if (list->count == 0) {
        free(list->plans);
        list->plans = NULL;
        return nib_set_error(NIB_ERROR_UNSUPPORTED, "no plan fits: %s", s.reason);
    }
    if (problem->options->batch_invariant)
        keep_one_order(list);
    return NIB_OK;
}

void plan_describe(const gemm_problem *problem, const gemm_plan *plan, nib_plan *described) {
    const gemm_tiling *t = &plan->tiling;
    int operand = t->kernel == NIB_KERNEL_GENERAL ? OPERAND_F32 : t->operand;
    *described = (nib_plan){
        .size = sizeof *described,
        .kernel = t->kernel,
        .block_m = t->block_m,
        .block_n = t->block_n,
        .block_k = t->block_k,
        .stages = plan->stages,
        .split_k = plan->split_k,
        .cluster_n = plan->cluster_n,
        .threads = t->threads,
        .ctas_per_sm = plan->ctas_per_sm,
        .smem_bytes = plan->smem_bytes,
        .tmem_columns = t->tmem_columns,
        .range = is_dot(t->kernel) ? NIB_RANGE_ANY : operand_range(problem->desc, operand),
        .input_pass = needs_input_pass(problem, t),
        .estimated_us = plan->microseconds,
    };
    snprintf(described->route, sizeof described->route, "%s", route_name(operand));
}
