/* One run: the input pass, routing, and the main loop's launch. */
#include "backend/epilogue.h"
#include "backend/shape.h"
#include "cuda/op.h"
#include "plan/families/gemv.h"
#include "plan/prefetch.h"

/* Byte offsets. The prepared form comes first. */
typedef struct workspace_layout {
    int64_t partials, tile_count, tiles, order, positions, gathered, bytes;
} workspace_layout;

typedef struct run {
    const cuda_op *op;
    const nib_run_args *args;
    const gemm_plan *plan;
    const kernel *const *kernels; /* by role */
    workspace_layout workspace;
    int64_t x_rows, row_tiles; /* the latter at most, under a grouped layout */
    bool pdl;                  /* for the next launch */
    bool weights_prefetched, quantises;
    const int *positions; /* of each slot, under the indexed layout */
    gemm_args gemm;
} run;

static int64_t y_rows(const cuda_op *op, int64_t m) {
    return output_rows(&op->desc, op->options.layout, m);
}

static int64_t most_row_tiles(const cuda_op *op, int64_t m, int block_m) {
    int64_t experts = op->desc.experts;
    if (op->options.layout == NIB_MASKED || experts == 1)
        return experts * ceil_div(m, block_m);
    return min_i64(m, (m + experts * (block_m - 1)) / block_m);
}

static int64_t prepared_bytes(const cuda_op *op, const gemm_tiling *t, int64_t m) {
    int64_t bytes = prepared_layout_of(t->operand, y_rows(op, m), op->desc.k).bytes;
    if (prepared_form_of(&op->problem, t).standard)
        prepared_matrix_of(&op->desc.acts, y_rows(op, m), op->desc.k, NULL, &bytes);
    return bytes;
}

/* Enough for every smaller M too, which may be split further. */
static int64_t partials_bytes(const cuda_op *op, int64_t m) {
    const plan_schedule *s = &op->schedule;
    int64_t rows = min_i64(s->most_partial_rows, MAX_SPLIT * round_up(m, 8));
    rows = max_i64(rows, partial_rows(&s->plans[op_bucket(op, m, m)], m));
    return rows * round_up(op->desc.n, 16) * (int64_t)sizeof(float);
}

static workspace_layout workspace_of(const cuda_op *op, int variant, int64_t m) {
    const kernel *const *kernels = op->kernels[variant];
    const gemm_tiling *t = &op->schedule.variants[variant].tiling;
    workspace_layout w = {0};
    if (kernels[ROLE_FROM_STANDARD] || kernels[ROLE_FROM_FLOAT])
        w.bytes = prepared_bytes(op, t, m);
    w.partials = w.bytes;
    if (kernels[ROLE_FINISH])
        w.bytes += partials_bytes(op, m);
    if (!kernels[ROLE_ROUTE])
        return w;
    w.tile_count = w.bytes;
    w.tiles = w.tile_count + 16;
    w.order = w.tiles + round_up(most_row_tiles(op, m, t->block_m) * (int64_t)sizeof(row_tile), 16);
    int64_t slot_words = op->options.layout == NIB_INDEXED ? round_up(4 * m, 16) : 0;
    w.positions = w.order + slot_words;
    w.bytes = w.gathered = w.positions + slot_words;
    if (kernels[ROLE_GATHER])
        w.bytes += m * prepared_layout_of(t->operand, m, op->desc.k).row_bytes;
    return w;
}

size_t cuda_workspace_size(const void *handle, int64_t m) {
    const cuda_op *op = handle;
    int64_t bytes = 0;
    for (int variant = 0; variant < op->schedule.variant_count && m > 0; variant++)
        bytes = max_i64(bytes, workspace_of(op, variant, m).bytes);
    return (size_t)bytes;
}

size_t cuda_prepared_size(const void *handle, int64_t m) {
    const cuda_op *op = handle;
    int64_t bytes = 0;
    for (int variant = 0; variant < op->schedule.variant_count; variant++)
        bytes = max_i64(bytes, prepared_bytes(op, &op->schedule.variants[variant].tiling, m));
    return (size_t)bytes;
}

static void *in_workspace(const run *r, int64_t offset) {
    return (unsigned char *)r->args->workspace + offset;
}

/* Within a call, each kernel starts under the tail of the one before. */
static nib_status launch_role(run *r, kernel_role role, launch how, const void *args) {
    how.pdl = r->pdl;
    how.stream = r->args->stream;
    r->pdl = true;
    return kernel_launch(r->kernels[role], &how, args);
}

static void use_standard(run *r, const nib_matrix *x) {
    bool by_vectors =
        stages_operands(r->plan->tiling.family) && r->op->desc.acts.format != NIB_Q8_1;
    gemm_args *g = &r->gemm;
    g->x = x->data;
    g->x_stride = round_up(x->data_stride, by_vectors ? 16 : 1);
    g->x_cols = g->k;
    g->x_row_scales = x->row_scales;
    g->x_tensor_scale = x->tensor_scales;
    g->x_group_scales = x->scales;
    g->x_group_stride = x->scale_stride / (int64_t)sizeof(float);
    g->x_scales = x->scales;
    g->x_scale_stride = x->scale_stride;
    g->x_scales_tiled = x->scale_layout == NIB_SCALES_128X4;
    g->x_scales_aligned = ((uintptr_t)x->scales | (uintptr_t)x->scale_stride) % 4 == 0;
}

static void use_prepared(run *r, const unsigned char *prepared) {
    gemm_args *g = &r->gemm;
    if (prepared_form_of(&r->op->problem, &r->plan->tiling).standard) {
        int64_t bytes;
        nib_matrix x = prepared_matrix_of(&r->op->desc.acts, r->x_rows, g->k, prepared, &bytes);
        use_standard(r, &x);
        return;
    }
    prepared_layout layout = prepared_layout_of(r->plan->tiling.operand, r->x_rows, g->k);
    g->x = prepared;
    g->x_stride = layout.row_bytes;
    g->x_cols = (int)(layout.row_bytes / OPERAND_BYTES(r->plan->tiling.operand));
    g->x_row_scales = (const float *)(prepared + layout.row_scales);
    g->x_group_scales = (const float *)(prepared + layout.group_scales);
    g->x_group_stride = ceil_div(g->k, 128);
    g->wide_rows = r->kernels[ROLE_WIDE_ROWS] ? (const int *)(prepared + layout.wide_rows) : NULL;
}

static nib_status take_input(run *r) {
    const cuda_op *op = r->op;
    if (r->args->prepared) {
        use_prepared(r, r->args->prepared);
        return NIB_OK;
    }
    const nib_matrix *x = r->args->x;
    bool from_float = x->encoding.format != op->desc.acts.format;
    r->quantises = from_float && routes_itself(&r->plan->tiling);
    const kernel *pass = r->kernels[from_float ? ROLE_FROM_FLOAT : ROLE_FROM_STANDARD];
    if (!pass) {
        use_standard(r, x);
        return NIB_OK;
    }
    input_config config = input_config_of(&op->problem, &r->plan->tiling, from_float);
    input_job job = {x, NULL, r->args->workspace, op_column_order(op), r->pdl, r->args->stream};
    job.prefetch = prefetch_under_input_pass(&op->problem, r->plan, r->row_tiles, op->packed);
    r->weights_prefetched = job.prefetch.bytes > 0;
    r->pdl = true;
    use_prepared(r, r->args->workspace);
    return input_launch(&op->device, pass, &config, &job);
}

static tile_table tile_table_of(const cuda_op *op, const nib_run_args *args) {
    int variant = op->schedule.variant_of[op_bucket(op, args->m, args->expected_m)];
    int block_m = op->schedule.variants[variant].tiling.block_m;
    workspace_layout w = workspace_of(op, variant, args->m);
    char *base = args->workspace;
    if (!op->kernels[variant][ROLE_ROUTE])
        return (tile_table){0};
    return (tile_table){(int *)(base + w.tile_count), (row_tile *)(base + w.tiles), block_m,
                        (int)most_row_tiles(op, args->m, block_m)};
}

static expert_ids ids_of(const cuda_op *op, const nib_run_args *args) {
    return (expert_ids){args->routing, args->expert_map, args->routing_int64, args->expert_map_size,
                        op->desc.experts};
}

route_args op_route_args(const cuda_op *op, const nib_run_args *args) {
    return (route_args){ids_of(op, args), (int)op->options.layout, (int)args->m,
                        .tables = {tile_table_of(op, args)},
                        .prefetch = prefetch_under_routing(&op->problem, args->m, op->packed)};
}

/* Every block reads all of the ids, so more blocks would only cost more. */
launch route_launch(route_args *routing) {
    enum { MOST_BLOCKS = 64 };
    int64_t slots = routing->layout == ROUTE_INDEXED ? routing->m : 0;
    int64_t threads = max_i64(max_i64(routing->ids.experts, slots), 32LL * routing->choice.tokens);
    threads = min_i64(round_up(threads, 32), ROUTE_MAX_THREADS);
    int64_t blocks = min_i64(ceil_div(slots, ROUTE_MAX_THREADS), MOST_BLOCKS);
    blocks = max_i64(blocks, routing->prefetch.share    ? ROUTE_PREFETCH_BLOCKS
                             : routing->tables[1].count ? 2
                                                        : 1);
    routing->share = (int)ceil_div(slots, blocks);
    return (launch){{(unsigned)blocks}, .threads = (int)threads};
}

static nib_status route(run *r, run_link link) {
    route_args routing = op_route_args(r->op, r->args);
    r->gemm.tile_count = routing.tables[0].count;
    r->gemm.tiles = routing.tables[0].tiles;
    if (link.routed)
        return NIB_OK;
    if (r->op->options.layout == NIB_INDEXED) {
        r->gemm.order = r->gemm.y_order = routing.order = in_workspace(r, r->workspace.order);
        r->positions = routing.positions = in_workspace(r, r->workspace.positions);
    }
    routing.beside_input_pass = r->pdl && !link.pdl;
    launch how = route_launch(&routing);
    return launch_role(r, ROLE_ROUTE, how, &routing);
}

static int64_t x_row_bytes(const run *r) {
    return (int64_t)r->gemm.x_cols * OPERAND_BITS(r->plan->tiling.operand) / 8;
}

/* Staged output leaves in pieces of 16 bytes: by TMA from wgmma, and by vector stores otherwise.
 * TMA cannot leave out a wide row, whose residual may lie in Y. */
static bool can_stage_stores(const run *r) {
    const gemm_args *g = &r->gemm;
    const epilogue_params *e = &g->epilogue;
    bool by_tma = r->plan->tiling.staged_rows,
         leaves_rows = r->op->options.adds_residual && g->wide_rows;
    if (!r->plan->tiling.staging_bytes ||
        (by_tma && (g->split_k > 1 || e->row_weights || leaves_rows)))
        return false;
    uintptr_t row_bytes = output_cols(&r->op->desc) * format_get(r->op->options.out_type)->bits / 8;
    uintptr_t residual = e->residual ? (uintptr_t)e->residual | (uintptr_t)e->residual_stride : 0;
    return ((uintptr_t)e->y | (uintptr_t)e->y_stride | residual | row_bytes) % 16 == 0;
}

/* The last tile's rows, where the host knows them, and otherwise half a tile. */
static int short_tile_rows(const run *r, int64_t x_rows) {
    const gemm_tiling *t = &r->plan->tiling;
    if (!t->family->trims)
        return 0;
    bool known = trims_last_tile(&r->op->problem, t) || x_rows < t->block_m;
    return known ? (int)(x_rows % t->block_m) : t->block_m / 2;
}

static nib_status encode_maps(const run *r, tma_args *all) {
    const gemm_tiling *t = &r->plan->tiling;
    const packed_layout *p = &r->op->problem.packing;
    const gemm_args *g = &all->gemm;
    int element = OPERAND_BYTES(t->operand), piece = piece_bytes(p),
        pieces = p->chunk_bytes / piece, slab_bytes = (int)min_i64(stage_row_bytes(t), 128);
    tensor_map_desc x = {
        .base = g->x,
        .element_bytes = element,
        .rank = 2,
        .extent = {x_row_bytes(r) / element, g->order && !g->gathers ? g->m : r->x_rows},
        .stride = {0, g->x_stride},
        .box = {slab_bytes / element, t->block_m / (g->shares_weights ? 1 : g->cluster_n)},
        .swizzle_bytes = slab_bytes,
    };
    tensor_map_desc weights = {
        .base = g->weights,
        .element_bytes = 8,
        .rank = 4,
        .extent = {piece / 8, p->chunks * pieces, p->tiles, r->op->desc.experts},
        .stride = {0, piece, p->chunks * p->chunk_bytes, p->slice_bytes},
        .box = {piece / 8, t->block_k / p->chunk_k * pieces, t->block_n / 16, 1},
    };
    if (t->family->bare_weights)
        weights = (tensor_map_desc){
            .base = g->weights,
            .element_bytes = 8,
            .rank = 5,
            .extent = {16 * p->bits, p->tiles, p->chunk_k / 64, p->chunks, r->op->desc.experts},
            .stride = {0, p->chunks * p->chunk_bytes, 128 * p->bits, p->chunk_bytes,
                       p->slice_bytes},
            .box = {16 * p->bits, t->block_n / 16, p->chunk_k / 64, t->block_k / p->chunk_k, 1},
        };
    if (g->shares_weights) /* one unit */
        weights.box[2] = weights.box[3] = 1;
    int token_bytes = staged_row_bytes(&r->op->problem, t),
        panel_bytes = token_bytes * 64 / t->block_n;
    tensor_map_desc y = {
        .base = g->epilogue.y,
        .element_bytes = 2,
        .rank = 2,
        .extent = {output_cols(&r->op->desc), y_rows(r->op, g->m)},
        .stride = {0, g->epilogue.y_stride},
        .box = {panel_bytes / 2, t->box_rows},
        .swizzle_bytes = panel_bytes,
    };
    NIB_TRY(tensor_map_encode(&x, &all->x));
    all->gemm.short_rows = short_tile_rows(r, (int64_t)x.extent[1]);
    x.box[1] = g->short_rows;
    if (g->short_rows)
        NIB_TRY(tensor_map_encode(&x, &all->short_x));
    NIB_TRY(tensor_map_encode(&weights, &all->weights));
    return g->staged_stores && t->staged_rows ? tensor_map_encode(&y, &all->y) : NIB_OK;
}

static nib_status launch_persistent(run *r, launch how) {
    const gemm_plan *p = r->plan;
    tma_args all = {.gemm = r->gemm};
    gemm_args *g = &all.gemm;
    g->gathers = g->order && !needs_gather_pass(&r->op->problem, p);
    if (g->gathers && p->split_k == 1 && ceil_div(g->k, p->tiling.block_k) >= p->stages)
        g->tiles_drawn = (int *)g->tile_count + 1;
    if (g->order && !g->gathers) {
        gather_args gather = {g->x,
                              in_workspace(r, r->workspace.gathered),
                              r->positions,
                              g->x_stride,
                              x_row_bytes(r),
                              g->top_k,
                              g->m};
        NIB_TRY(launch_role(r, ROLE_GATHER, (launch){{r->x_rows}, GATHER_THREADS}, &gather));
        g->x = gather.to;
        g->x_stride = gather.row_bytes;
    }
    g->staged_stores = can_stage_stores(r);
    NIB_TRY(encode_maps(r, &all));
    int64_t clusters = r->row_tiles * g->column_tiles;
    int resident = r->op->device.profile.multiprocessors * p->ctas_per_sm;
    if (cluster_k(p) == 1)
        clusters = min_i64(clusters, max_i64(resident / (p->cluster_n * p->split_k), 1));
    how.grid[1] = splits_in_memory(p) ? (unsigned)p->split_k : 1;
    how.grid[0] = (unsigned)(clusters * how.cluster);
    return launch_role(r, ROLE_MULTIPLY, how, &all);
}

/* Blocks that find no wide row leave at once, so there are only enough to fill the GPU. But real
 * BF16 input has a wide row now and then, and a single one must fill it. */
static nib_status redo_wide_rows(run *r) {
    gemm_tiling t = wide_rows_tiling(&r->op->problem);
    int64_t row_tiles = r->gemm.tiles ? r->row_tiles : ceil_div(r->args->m, t.block_m);
    int64_t sharers = r->op->desc.acts.format == NIB_BF16 ? 1 : row_tiles;
    int64_t columns = min_i64(ceil_div(r->gemm.n, t.block_n),
                              ceil_div(r->op->device.profile.multiprocessors, sharers));
    return launch_role(r, ROLE_WIDE_ROWS, (launch){{row_tiles, columns}, .threads = t.threads},
                       &r->gemm);
}

static nib_status multiply(run *r) {
    const gemm_plan *p = r->plan;
    int64_t column_tiles = r->gemm.column_tiles;
    if (!r->gemm.tiles && r->row_tiles == 1 && !r->weights_prefetched)
        r->gemm.prefetch_bytes = prefetch_at_start(&r->op->problem, p, column_tiles);
    launch how = {
        .grid = {r->row_tiles * p->split_k, min_i64(column_tiles, MAX_GRID_Y)},
        .threads = p->tiling.threads,
        .smem_bytes = p->smem_bytes,
        .cluster = cluster_k(p) * p->cluster_n,
    };
    if (splits_in_memory(p))
        r->gemm.partials = in_workspace(r, r->workspace.partials);
    if (uses_tma(&p->tiling))
        return launch_persistent(r, how);
    if (p->tiling.family->grid == GRID_BANDED) {
        how.grid[0] = (unsigned)(r->row_tiles * column_tiles);
        how.grid[1] = (unsigned)p->split_k;
    }
    return launch_role(r, ROLE_MULTIPLY, how, &r->gemm);
}

static nib_status finish_split(run *r) {
    gemm_tiling t = wide_rows_tiling(&r->op->problem);
    int64_t rows = min_i64(ceil_div(r->args->m, t.block_m), MAX_GRID_Y);
    return launch_role(r, ROLE_FINISH,
                       (launch){{ceil_div(r->gemm.n, t.block_n), rows}, .threads = t.threads},
                       &r->gemm);
}

static gemm_args gemm_args_of(const cuda_op *op, const gemm_plan *p, const nib_run_args *args) {
    const packed_layout *packed = &op->problem.packing;
    uintptr_t pair_bytes = (uintptr_t)format_get(op->options.out_type)->bits / 4;
    int64_t column_tiles = ceil_div(op->desc.n, (int64_t)p->tiling.block_n * p->cluster_n);
    return (gemm_args){
        .column_tiles = (int)column_tiles,
        .column_inverse = (1ULL << 63) / (uint64_t)column_tiles + 1,
        .weights = op->packed,
        .slice_bytes = packed->slice_bytes,
        .row_info_offset = packed->row_info_offset,
        .column_order_offset =
            p->tiling.family->multiplier == BY_FP32 ? packed->column_order_offset : 0,
        .m = (int)args->m,
        .n = (int)op->desc.n,
        .k = (int)op->desc.k,
        .chunks = (int)packed->chunks,
        .stages = p->stages,
        .split_k = p->split_k,
        .split_share = p->split_share,
        .spare_offset = p->spare_offset,
        .k_per_split = (int)p->k_per_split,
        .cluster_n = p->cluster_n,
        .shares_weights = shares_weights(&op->problem, p, args->m),
        .epilogue = epilogue_of(&op->options, args),
        .split_halves = op->desc.halves == NIB_HALVES_SPLIT,
        .paired_stores = op->desc.n % 2 == 0 &&
                         ((uintptr_t)args->y | (uintptr_t)args->y_stride) % pair_bytes == 0,
        .top_k = args->top_k,
        .read_once = (op->options.layout == NIB_MASKED ? args->expected_m : args->m) <=
                     p->tiling.block_m * (op->options.layout == NIB_MASKED ? 1 : op->desc.experts),
    };
}

gemv_args op_gemv_args(const cuda_op *op, const gemm_plan *plan, const nib_run_args *args,
                       bool quantises) {
    gemv_args all = {ids_of(op, args), .gemm = gemm_args_of(op, plan, args)};
    if (quantises) {
        input_config config = input_config_of(&op->problem, &plan->tiling, true);
        all.floats = input_args_of(&config, &(input_job){args->x, .prepared = args->workspace});
    }
    return all;
}

static nib_status multiply_by_slots(run *r, choose_args choice) {
    gemv_args all = op_gemv_args(r->op, r->plan, r->args, r->quantises);
    gemv_grid grid = gemv_grid_of(&r->op->problem, r->args->m);
    all.gemm = r->gemm;
    all.group_slots = grid.group_slots;
    all.choice = choice;
    launch how = {{(unsigned)grid.groups, (unsigned)grid.blocks},
                  r->plan->tiling.threads,
                  r->plan->smem_bytes};
    return launch_role(r, ROLE_MULTIPLY, how, &all);
}

static nib_status check_pointers(const nib_run_args *args) {
    if (args->x)
        NIB_TRY(check_matrix_pointers(args->x, "x"));
    NIB_TRY(gpu_check_pointer(args->prepared, "prepared"));
    NIB_TRY(gpu_check_pointer(args->y, "y"));
    NIB_TRY(gpu_check_pointer(args->residual, "residual"));
    NIB_TRY(gpu_check_pointer(args->bias, "bias"));
    NIB_TRY(gpu_check_pointer(args->row_weights, "row_weights"));
    NIB_TRY(gpu_check_pointer(args->routing, "routing"));
    NIB_TRY(gpu_check_pointer(args->expert_map, "expert_map"));
    return gpu_check_pointer(args->workspace_bytes ? args->workspace : NULL, "workspace");
}

nib_status op_launch(const cuda_op *op, const nib_run_args *args, run_link link) {
    int bucket = op_bucket(op, args->m, args->expected_m),
        variant = op->schedule.variant_of[bucket];
    const gemm_plan *p = &op->schedule.plans[bucket];
    run r = {
        .op = op,
        .args = args,
        .plan = p,
        .kernels = op->kernels[variant],
        .workspace = workspace_of(op, variant, args->m),
        .x_rows = op->options.layout == NIB_INDEXED ? ceil_div(args->m, args->top_k)
                                                    : y_rows(op, args->m),
        .row_tiles = most_row_tiles(op, args->m, p->tiling.block_m),
        .pdl = link.pdl,
        .positions = link.positions,
        .gemm = gemm_args_of(op, p, args),
    };
    r.gemm.order = link.order;
    r.gemm.y_order = routes_itself(&p->tiling) ? link.positions : NULL;
    r.gemm.old_tiles = link.old_tiles;
    NIB_TRY(take_input(&r));
    if (routes_itself(&p->tiling))
        return multiply_by_slots(&r, link.choice);
    if (r.kernels[ROLE_ROUTE])
        NIB_TRY(route(&r, link));
    NIB_TRY(multiply(&r));
    if (splits_in_memory(p))
        NIB_TRY(finish_split(&r));
    return r.kernels[ROLE_WIDE_ROWS] ? redo_wide_rows(&r) : NIB_OK;
}

nib_status cuda_run(const void *handle, const nib_run_args *args) {
    const cuda_op *op = handle;
    NIB_TRY(gpu_enter(&op->device));
    NIB_TRY(check_pointers(args));
    return op_launch(op, args, (run_link){op->options.pdl});
}
