/* Lists the legal plans. A constraint takes the place of the usual values for its dimension. */
#include "plan/families/shared.h"

#include <stdio.h>
#include <stdlib.h>

enum { MAX_PLANS = 4096, SPLIT_UNIT = 256 };

/* A fallback comes after the families that it stands in for. */
static const kernel_family *const families[] = {
    &stream_family,    &stream_blocks_family, &wgmma_ss_family, &wgmma_family,
    &tcgen05_family,   &scaled_family,        &portable_family, &dot_family,
    &dot_tiled_family, &fma_family,           &general_family,  &gemv_family,
};

const kernel_family *family_of(nib_kernel kernel) {
    for (int i = 0; i < NIB_COUNT(families); i++)
        if (families[i]->kernel == kernel)
            return families[i];
    return NULL;
}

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
    if (constraint || !usual[0])
        return index ? 0 : constraint ? constraint : 1;
    return usual[index];
}

const char *route_name(int operand) {
    static const char *const names[] = {"f32", "bf16", "f16", "fp8", "fp8", "int8", "fp4", "mxfp8"};
    return names[operand];
}

static nib_status refuse_target(const gemm_problem *p, const kernel_family *f) {
    char targets[128] = "";
    for (int i = 0, used = 0; profile_at(i); i++)
        if (profile_at(i)->has & f->needs)
            used += snprintf(targets + used, sizeof targets - used, "%s%s", used ? ", " : "",
                             profile_at(i)->name);
    return UNSUPPORTED("the %s kernel needs %s, not %s", f->name, targets, p->profile->name);
}

static nib_status choose_route(const gemm_problem *p, gemm_tiling *t) {
    const kernel_family *f = t->family;
    if (p->options->vmad && f->multiplier != BY_DOT_PRODUCTS)
        return UNSUPPORTED("vmad is set, and only the dot kernels, on q8_1 activations, have it");
    return f->needs & ~p->profile->has ? refuse_target(p, f) : f->route(p, t);
}

static nib_status complete_tiling(const gemm_problem *p, gemm_tiling *t) {
    bool half =
        t->family->halves_chunks && t->block_k == 64 && !format_is_gguf(p->desc->weights.format);
    if (stages_operands(t->family) && t->block_k % p->packing.chunk_k && !half)
        return refuse_tile(t, p->packing.chunk_k == 64
                                  ? "block_k is a multiple of 64"
                                  : "block_k is a multiple of 128 with these scales");
    return t->family->complete(p, t);
}

static nib_status check_cluster(const gemm_problem *p, gemm_plan *c) {
    const gemm_tiling *t = &c->tiling;
    const char *name = t->family->name;
    int most_split = t->split_fragments == NO_SPLIT ? 1 : (int)max_i64(t->family->most_split_k, 1);
    int most_shared = c->split_k == 1 ? (int)max_i64(t->family->most_cluster_n, 1) : 1;
    if (c->split_k > most_split)
        return UNSUPPORTED("split_k is %d, and the %s kernel's limit with this tile is %d",
                           c->split_k, name, most_split);
    if (c->cluster_n > most_shared)
        return UNSUPPORTED("cluster_n is %d, and the %s kernel's limit with split_k %d is %d",
                           c->cluster_n, name, c->split_k, most_shared);
    if (c->split_k > 2 && p->options->batch_invariant)
        return UNSUPPORTED("split_k is %d, and batch_invariant allows 2", c->split_k);
    int64_t together = max_i64(t->split_fragments, 1),
            fragments = t->block_n / 16 * (t->block_m / 8);
    c->split_share = (int)(together * ceil_div(fragments / together, c->split_k));
    int64_t k = p->desc->k;
    c->k_per_split =
        c->split_k == 1 ? round_up(k, 64) : round_up(ceil_div(k, c->split_k), SPLIT_UNIT);
    if (c->k_per_split * (c->split_k - 1) >= k)
        return UNSUPPORTED("split_k is %d, but K = %lld in runs of %d columns leaves a part empty",
                           c->split_k, (long long)k, SPLIT_UNIT);
    return NIB_OK;
}

static int smem_for_ctas(const profile *gpu, int ctas) {
    return (int)min_i64(gpu->smem_per_block, gpu->smem_per_sm / ctas - gpu->smem_reserved);
}

/* Output staging, or else the inbox for the other blocks' partial sums. */
static int spare_bytes(const gemm_plan *c) {
    return cluster_k(c) == 1 ? c->tiling.staging_bytes : (cluster_k(c) - 1) * c->split_share * 512;
}

static int useful_stages(const gemm_problem *p, const gemm_plan *c, int ctas) {
    const kernel_family *f = c->tiling.family;
    return f->useful_stages ? f->useful_stages(p, c, ctas) : f->most_stages;
}

static nib_status fit_stages(const gemm_problem *p, gemm_plan *c) {
    const gemm_tiling *t = &c->tiling;
    int least = t->family->least_stages, most = t->family->most_stages;
    if (c->stages < least || c->stages > most)
        return UNSUPPORTED("stages is %d, and the %s kernel takes %d to %d", c->stages,
                           t->family->name, least, most);
    c->spare_offset =
        t->header_bytes + (int)max_i64((int64_t)c->stages * t->stage_bytes, t->partial_bytes);
    c->smem_bytes = c->spare_offset + spare_bytes(c);
    if (c->smem_bytes > p->profile->smem_per_block)
        return UNSUPPORTED("the %s kernel with block_m %d, block_n %d, block_k %d and %d stages "
                           "needs %d bytes of shared memory, and the limit is %d",
                           t->family->name, t->block_m, t->block_n, t->block_k, c->stages,
                           c->smem_bytes, p->profile->smem_per_block);
    c->ctas_per_sm = t->most_ctas_per_sm;
    while (c->smem_bytes > smem_for_ctas(p->profile, c->ctas_per_sm))
        c->ctas_per_sm--;
    /* A ring deep enough for a whole multiprocessor claims it. Under a dependent launch two blocks
     * would otherwise share one while another stood idle. */
    if (t->family->claims_sm && c->stages > useful_stages(p, c, 2))
        c->ctas_per_sm = 1;
    if (t->family->claims_sm && c->ctas_per_sm == 1)
        c->smem_bytes =
            (int)max_i64(c->smem_bytes, smem_for_ctas(p->profile, 2) + p->profile->smem_reserved);
    return NIB_OK;
}

nib_status plan_split(const gemm_problem *problem, gemm_plan *plan, int split_k) {
    plan->split_k = split_k;
    plan->cluster_n = 1;
    NIB_TRY(check_cluster(problem, plan));
    return fit_stages(problem, plan);
}

/* As many as fit beside `ctas` - 1 other blocks, and are of use. */
static int usual_stages(const gemm_problem *p, const gemm_plan *c, int ctas) {
    const gemm_tiling *t = &c->tiling;
    if (t->family->least_stages == t->family->most_stages)
        return t->family->most_stages;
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

static void add_clusters(search *s, const gemm_tiling *t, const nib_options *o) {
    const kernel_family *f = t->family;
    gemm_plan c = {.tiling = *t};
    for (int i = 0; (c.split_k = choice(f->split_k, o->split_k, i)); i++)
        for (int j = 0; (c.cluster_n = choice(f->cluster_n, o->cluster_n, j)); j++)
            if (passes(s, 4, check_cluster(s->problem, &c)))
                add_stages(s, c);
}

/* A row's bits follow from the order of its sums, so that is fixed here whatever M. */
static nib_options batch_invariant(const gemm_problem *p, const kernel_family *f) {
    nib_options o = *p->options;
    if (f->fix_order)
        f->fix_order(p, &o);
    o.split_k = o.split_k ? o.split_k : 1;
    return o;
}

static void add_family(search *s, const kernel_family *f) {
    const gemm_problem *p = s->problem;
    nib_options o = p->options->batch_invariant ? batch_invariant(p, f) : *p->options;
    gemm_tiling shape = {f};
    if (!passes(s, 1, choose_route(p, &shape)))
        return;
    for (int i = 0; (shape.block_m = choice(f->block_m, o.block_m, i)); i++)
        for (int j = 0; (shape.block_n = choice(f->block_n, o.block_n, j)); j++)
            for (int l = 0; (shape.block_k = choice(f->block_k, o.block_k, l)); l++) {
                gemm_tiling t = shape;
                nib_status status = complete_tiling(p, &t);
                if (passes(s, t.threads ? 3 : 2, status)) /* it has threads if its shape exists */
                    add_clusters(s, &t, &o);
            }
}

static bool same_loop(const kernel_family *a, const kernel_family *b) {
    return strcmp(a->source, b->source) == 0;
}

/* Keeps the plans that sum in one order: those for many rows if there are any, and else the first
 * kernel's. */
static void keep_one_order(plan_list *list) {
    gemm_tiling chosen = list->plans[0].tiling;
    for (int i = 0; i < list->count; i++) {
        const gemm_tiling *t = &list->plans[i].tiling;
        if (uses_tma(t) || (t->family == chosen.family && t->warps_k < chosen.warps_k))
            chosen = *t;
    }
    int kept = 0;
    for (int i = 0; i < list->count; i++) {
        const gemm_tiling *t = &list->plans[i].tiling;
        if (same_loop(t->family, chosen.family) && t->warps_k == chosen.warps_k)
            list->plans[kept++] = list->plans[i];
    }
    list->count = kept;
}

nib_status plans_list(const gemm_problem *problem, plan_list *list) {
    *list = (plan_list){malloc(MAX_PLANS * sizeof(gemm_plan)), 0};
    CHECK_ALLOCATED(list->plans);
    search s = {problem, list, 0, "the cpu kernel does not run on a GPU"};
    nib_kernel wanted = problem->options->kernel;
    for (int i = 0; i < NIB_COUNT(families); i++) {
        const kernel_family *f = families[i];
        bool unserved = list->count == 0 || same_loop(f, list->plans[0].tiling.family);
        if (wanted ? f->kernel == wanted : !f->fallback || unserved)
            add_family(&s, f);
    }
    if (list->count == 0) {
        free(list->plans);
        list->plans = NULL;
        return UNSUPPORTED("no plan fits: %s", s.reason);
    }
    if (problem->options->batch_invariant)
        keep_one_order(list);
    return NIB_OK;
}

/* Multiply-adds have BF16's exponents, and weights that are relative to their row's shift. */
int range_held(const gemm_problem *problem, const gemm_tiling *tiling) {
    if (!stages_operands(tiling->family))
        return NIB_RANGE_ANY;
    return operand_range(problem->desc,
                         tiling->operand == OPERAND_F32 ? OPERAND_BF16 : tiling->operand);
}

void plan_describe(const gemm_problem *problem, const gemm_plan *plan, nib_plan *described) {
    const gemm_tiling *t = &plan->tiling;
    int operand = t->family->multiplier == BY_FP32 ? OPERAND_F32 : t->operand;
    *described = (nib_plan){
        .size = sizeof *described,
        .kernel = t->family->kernel,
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
        .range = range_held(problem, t),
        .input_pass = needs_input_pass(problem, t),
        .estimated_us = plan->microseconds,
    };
    snprintf(described->route, sizeof described->route, "%s", route_name(operand));
}
