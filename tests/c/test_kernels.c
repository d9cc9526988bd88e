/* Compiles kernels with no GPU, and fails on a spill, a stack frame or a serialised wgmma.
 *
 * `test_kernels` takes a covering subset of the usual kernels, or all of them in a full run.
 * `test_kernels NAME` takes one of the sets that are listed at the end. */
#include "kernel_set.h"

#include "cuda/cache.h"
#include "format/format.h"
#include "plan/schedule.h"
#include "plan/specs.h"

static const nib_encoding FP8_BLOCKS = {NIB_FP8, 128, 128, NIB_F32, 0},
                          FP8_GROUPS = {NIB_FP8, 128, 1, NIB_F32, 0};

static nib_encoding plain(nib_format format) {
    int group = format_is_gguf(format) ? 0 : format_get(format)->block;
    return (nib_encoding){format, group, 1, NIB_F32, 0};
}

static bool is_gguf_pair(nib_format weights, nib_format acts) {
    return format_is_gguf(weights) || acts == NIB_Q8_1;
}

static nib_weights_desc layer(nib_target target, nib_encoding weights, nib_encoding acts) {
    return (nib_weights_desc){
        .target = target, .weights = weights, .acts = acts, .experts = 1, .n = 4096, .k = 4096};
}

/* Adds the best plan for `m` rows, or those for every M if that is 0, with their other kernels. */
static void add_plans(const nib_weights_desc *desc, nib_options options, int64_t m) {
    options.out_type = options.out_type ? options.out_type : NIB_BF16;
    gemm_problem p = problem_of(desc, &options, profile_of(desc->target));
    plan_list list;
    plan_schedule all = {.variant_count = 1};
    assert_int_equal(plans_list(&p, &list), NIB_OK);
    if (m == 0) {
        assert_int_equal(schedule_make(&p, &list, (const gemm_plan *[BUCKETS]){0}, &all), NIB_OK);
    } else {
        plans_rank(&p, &list, m);
        all.variants[0] = list.plans[0];
    }
    kernel_spec spec;
    for (int i = 0; i < all.variant_count; i++)
        for (kernel_role r = 0; r < ROLES; r++)
            if (role_spec(&p, &all.variants[i], r, &spec))
                add_spec(spec);
    free(list.plans);
}

/* Only the main loop of the best plan. */
static void add_main_loop(const nib_weights_desc *desc, nib_options options, int64_t m) {
    options.out_type = NIB_BF16;
    gemm_problem p = problem_of(desc, &options, profile_of(desc->target));
    plan_list list;
    kernel_spec spec;
    assert_int_equal(plans_list(&p, &list), NIB_OK);
    plans_rank(&p, &list, m);
    role_spec(&p, list.plans, ROLE_MULTIPLY, &spec);
    add_spec(spec);
    free(list.plans);
}

/* The three grouped layouts compile to one main loop, so the indexed one stands for all. */
static void add_main_loops(const nib_weights_desc *desc, nib_layout layout) {
    bool dense = layout == NIB_DENSE;
    add_plans(desc, (nib_options){.layout = layout, .kernel = NIB_KERNEL_STREAM}, dense ? 1 : 16);
    add_plans(desc, (nib_options){.layout = layout, .kernel = NIB_KERNEL_WGMMA}, dense ? 2048 : 64);
    add_plans(desc, (nib_options){.layout = layout, .kernel = NIB_KERNEL_PORTABLE}, dense ? 64 : 8);
}

static void every_pair_and_layout(void) {
    for (nib_format weights = NIB_F32; format_get(weights); weights++) {
        for (nib_format acts = NIB_F32; format_get(acts); acts++) {
            if (nib_supports(NIB_SM90, weights, acts, NIB_DENSE) != NIB_OK ||
                is_gguf_pair(weights, acts))
                continue;
            nib_weights_desc desc = layer(NIB_SM90, plain(weights), plain(acts));
            add_spec(pack_spec(&desc));
            add_main_loops(&desc, NIB_DENSE);
            add_main_loops(&desc, NIB_INDEXED);
        }
    }
}

/* Pairs take the main loops in turn, so that each type meets all three. */
static void gguf_pairs(void) {
    const nib_format acts[] = {NIB_BF16, NIB_F16, NIB_Q8_1};
    const nib_kernel loops[] = {NIB_KERNEL_STREAM, NIB_KERNEL_WGMMA, NIB_KERNEL_PORTABLE};
    for (nib_format weights = NIB_F32; format_get(weights); weights++) {
        for (int i = 0; i < NIB_COUNT(acts); i++) {
            if (!is_gguf_pair(weights, acts[i]) || pair_check(weights, acts[i]) != NIB_OK)
                continue;
            nib_weights_desc desc = layer(NIB_SM90, plain(weights), plain(acts[i]));
            nib_kernel loop = loops[(weights + i) % NIB_COUNT(loops)];
            nib_options options = {.kernel = loop, .layout = weights % 2 ? NIB_INDEXED : NIB_DENSE};
            add_main_loop(&desc, options, loop == NIB_KERNEL_STREAM ? 16 : 2048);
        }
    }
    const nib_format in_integers[] = {NIB_MXFP4, NIB_Q5_K, NIB_IQ2_XS};
    for (int i = 0; i < NIB_COUNT(in_integers); i++) {
        nib_weights_desc desc = layer(NIB_SM90, plain(in_integers[i]), plain(NIB_Q8_1));
        add_main_loop(&desc, (nib_options){.block_m = 8, .block_n = 224}, 1);
    }
    nib_weights_desc desc = layer(NIB_SM90, plain(NIB_Q4_K), plain(NIB_Q8_1));
    add_spec(pack_spec(&desc));
    add_spec(unpack_spec(&desc));
    add_plans(&desc, (nib_options){.kernel = NIB_KERNEL_GENERAL}, 1);
    add_plans(&desc, (nib_options){.kernel = NIB_KERNEL_DOT}, 1);
    add_plans(&desc, (nib_options){.kernel = NIB_KERNEL_DOT_TILED}, 2048);
    desc.target = NIB_SM100;
    add_main_loop(&desc, (nib_options){.kernel = NIB_KERNEL_TCGEN05}, 2048);
    desc = layer(NIB_SM75, plain(NIB_MXFP4), plain(NIB_Q8_1));
    add_plans(&desc, (nib_options){0}, 2048);
}

/* Each type meets both kernels and both targets. tests/python/test_pascal.py runs this with NVRTC
 * 12. */
static void pascal(void) {
    for (nib_format weights = NIB_F32; format_get(weights); weights++) {
        if (pair_check(weights, NIB_Q8_1) != NIB_OK)
            continue;
        nib_weights_desc desc = layer(NIB_SM60, plain(weights), plain(NIB_Q8_1));
        if (weights == NIB_INT3 || weights == NIB_INT8)
            desc.weights = (nib_encoding){weights, 32, 1, NIB_F32, NIB_HAS_ZERO_POINTS};
        if (format_is_gguf(weights))
            add_spec(weights % 3 ? pack_spec(&desc) : unpack_spec(&desc));
        add_plans(&desc, (nib_options){0}, weights % 2 ? 2048 : 1);
        desc.target = NIB_SM61;
        add_plans(&desc, (nib_options){.layout = NIB_INDEXED}, weights % 2 ? 1 : 2048);
    }
    nib_weights_desc volta = layer(NIB_SM70, plain(NIB_Q4_K), plain(NIB_Q8_1));
    add_spec(pack_spec(&volta));
    add_plans(&volta, (nib_options){0}, 1);
    const nib_format others[][2] = {{NIB_Q6_K, NIB_F16}, {NIB_MXFP4, NIB_MXFP8}};
    for (int i = 0; i < NIB_COUNT(others); i++) {
        nib_weights_desc desc = layer(NIB_SM60, plain(others[i][0]), plain(others[i][1]));
        add_spec(pack_spec(&desc));
        add_spec(unpack_spec(&desc));
        add_plans(&desc, (nib_options){0}, i ? 1 : 2048);
        add_plans(&desc, (nib_options){.kernel = NIB_KERNEL_GENERAL}, 1);
    }
}

static void scales_and_zero_points(void) {
    const nib_encoding cases[][2] = {
        {FP8_BLOCKS, FP8_GROUPS},
        {{NIB_INT4, 128, 1, NIB_BF16, 0}, FP8_GROUPS},
        {{NIB_INT4, 128, 1, NIB_F16, NIB_HAS_ZERO_POINTS | NIB_HAS_COLUMN_ORDER}, plain(NIB_F16)},
        {{NIB_INT4, 128, 1, NIB_F16, 0}, plain(NIB_BF16)},
        {{NIB_INT3, 32, 1, NIB_F32, NIB_HAS_ZERO_POINTS}, plain(NIB_F16)},
        {{NIB_INT8, 64, 1, NIB_F16, NIB_HAS_ZERO_POINTS}, plain(NIB_BF16)},
        {plain(NIB_MXFP4), FP8_GROUPS},
    };
    for (int i = 0; i < NIB_COUNT(cases); i++) {
        nib_weights_desc desc = layer(NIB_SM90, cases[i][0], cases[i][1]);
        add_spec(pack_spec(&desc));
        add_spec(unpack_spec(&desc));
        add_main_loops(&desc, NIB_DENSE);
        add_main_loop(&desc, (nib_options){.kernel = NIB_KERNEL_WGMMA}, 32);
        add_plans(&desc, (nib_options){.range = NIB_RANGE_ANY}, 1);
    }
}

static void undecoded_weights(void) {
    nib_options options = {.kernel = NIB_KERNEL_WGMMA_SS};
    nib_weights_desc desc = layer(NIB_SM90, plain(NIB_FP8), plain(NIB_FP8));
    add_main_loop(&desc, options, 2048);
    desc = layer(NIB_SM90, FP8_BLOCKS, FP8_GROUPS);
    add_plans(&desc, options, 0);
    desc.halves = NIB_HALVES_SPLIT;
    options.layout = NIB_INDEXED;
    options.activation = NIB_ACT_SWIGLU;
    add_main_loop(&desc, options, 2048);
}

static void every_row_count(void) {
    const nib_format pairs[][2] = {{NIB_NVFP4, NIB_BF16}, {NIB_MXFP4, NIB_MXFP8}};
    for (int i = 0; i < NIB_COUNT(pairs); i++) {
        nib_weights_desc desc = layer(NIB_SM90, plain(pairs[i][0]), plain(pairs[i][1]));
        desc.n = 28672;
        add_plans(&desc, (nib_options){0}, 0);
    }
}

static void epilogues(void) {
    nib_weights_desc desc = layer(NIB_SM90, plain(NIB_MXFP4), plain(NIB_BF16));
    add_plans(&desc, (nib_options){.out_type = NIB_F32}, 2048);
    add_plans(&desc, (nib_options){.out_type = NIB_F16, .activation = NIB_ACT_GELU}, 2048);
    for (int64_t m = 8; m <= 2048; m *= 16)
        add_main_loop(&desc, (nib_options){.adds_residual = true}, m);
    desc.halves = NIB_HALVES_INTERLEAVED;
    desc.experts = 32;
    add_main_loop(&desc, (nib_options){.layout = NIB_INDEXED, .activation = NIB_ACT_GEGLU}, 8192);
    add_main_loop(&desc, (nib_options){.layout = NIB_INDEXED, .activation = NIB_ACT_GEGLU_TANH},
                  8192);
    for (int64_t m = 4; m <= 32768; m *= 16)
        add_plans(&desc, (nib_options){.layout = NIB_INDEXED, .activation = NIB_ACT_SWIGLU_CLAMPED},
                  m);
}

static void other_targets(void) {
    const nib_target targets[] = {NIB_SM75, NIB_SM80,  NIB_SM86,  NIB_SM87,
                                  NIB_SM89, NIB_SM100, NIB_SM110, NIB_SM120};
    for (int i = 0; i < NIB_COUNT(targets); i++) {
        const profile *row = profile_of(targets[i]);
        if (cache_compiler_version(targets[i]) < row->compilers.least) {
            report_skip(row->name, "NVRTC is too old");
            continue;
        }
        nib_weights_desc desc = layer(targets[i], plain(NIB_MXFP4), plain(NIB_MXFP8));
        add_spec(pack_spec(&desc));
        add_plans(&desc, (nib_options){0}, 1);
        add_plans(&desc, (nib_options){0}, 2048);
        desc = layer(targets[i], plain(NIB_INT8), plain(NIB_INT8));
        add_plans(&desc, (nib_options){0}, 2048);
    }
    nib_weights_desc desc = layer(NIB_SM89, FP8_BLOCKS, FP8_GROUPS);
    add_plans(&desc, (nib_options){0}, 2048);
    desc = layer(NIB_SM75, plain(NIB_NVFP4), plain(NIB_BF16));
    add_plans(&desc, (nib_options){0}, 2048);
    add_plans(&desc, (nib_options){.kernel = NIB_KERNEL_FMA}, 2048);
}

/* Weights that differ only in their decoder are left to the dense layout. */
static void blackwell(void) {
    for (nib_format weights = NIB_F32; format_get(weights); weights++) {
        for (nib_format acts = NIB_F32; format_get(acts); acts++) {
            if (nib_supports(NIB_SM100, weights, acts, NIB_DENSE) != NIB_OK ||
                format_get(acts)->element > ELEMENT_E4M3 || format_is_gguf(weights) ||
                (acts == NIB_F16 && weights != NIB_MXFP4))
                continue;
            nib_weights_desc desc = layer(NIB_SM100, plain(weights), plain(acts));
            bool scaled = OPERAND_IS_SCALED(packing_of(&desc).placement);
            add_main_loop(&desc, (nib_options){.kernel = NIB_KERNEL_TCGEN05}, 2048);
            if (scaled || weights == NIB_MXFP4)
                add_main_loop(
                    &desc, (nib_options){.kernel = NIB_KERNEL_TCGEN05, .layout = NIB_INDEXED}, 64);
            desc.target = NIB_SM120;
            if (scaled) {
                add_main_loop(&desc, (nib_options){.kernel = NIB_KERNEL_SCALED}, 8192);
                add_main_loop(&desc,
                              (nib_options){.kernel = NIB_KERNEL_SCALED, .layout = NIB_INDEXED}, 1);
            }
        }
    }
    /* The tallest tile that the planner allows is the nearest to spilling. */
    nib_weights_desc desc = layer(NIB_SM120, plain(NIB_MXFP4), plain(NIB_MXFP8));
    add_main_loop(&desc, (nib_options){.kernel = NIB_KERNEL_SCALED, .block_m = 120, .block_n = 64},
                  8192);
}

static void add_every_tile(const nib_weights_desc *desc, nib_options options) {
    options.out_type = NIB_BF16;
    for (options.kernel = NIB_KERNEL_PORTABLE; nib_kernel_name(options.kernel); options.kernel++) {
        if (options.kernel == NIB_KERNEL_FMA && target_has(desc->target, HAS_BF16_MMA))
            continue;
        gemm_problem p = problem_of(desc, &options, profile_of(desc->target));
        plan_list list;
        kernel_spec spec;
        if (plans_list(&p, &list) != NIB_OK)
            continue;
        for (int i = 0; i < list.count; i++)
            if (role_spec(&p, &list.plans[i], ROLE_MULTIPLY, &spec))
                add_spec(spec);
        free(list.plans);
    }
}

/* Checks the planner's count of registers. It takes minutes. */
static void every_tile(void) {
    const nib_encoding cases[][2] = {
        {plain(NIB_NVFP4), plain(NIB_BF16)},
        {plain(NIB_MXFP4), plain(NIB_MXFP8)},
        {plain(NIB_BF16), plain(NIB_BF16)},
        {plain(NIB_MXFP8), plain(NIB_F16)},
        {FP8_BLOCKS, FP8_GROUPS},
        {{NIB_INT4, 128, 1, NIB_F16, NIB_HAS_ZERO_POINTS}, plain(NIB_BF16)},
        {plain(NIB_INT4), plain(NIB_FP8)},
        {{NIB_INT4, 128, 1, NIB_BF16, 0}, plain(NIB_FP8)},
    };
    for (int i = 0; i < NIB_COUNT(cases); i++) {
        nib_weights_desc desc = layer(NIB_SM90, cases[i][0], cases[i][1]);
        add_every_tile(&desc, (nib_options){0});
    }
}

/* Their main loops come in several heights, which takes more registers. */
static void every_tile_of_experts(void) {
    const nib_encoding cases[][2] = {
        {plain(NIB_MXFP4), plain(NIB_BF16)},
        {plain(NIB_MXFP4), plain(NIB_MXFP8)},
        {FP8_BLOCKS, FP8_GROUPS},
        {{NIB_INT4, 128, 1, NIB_F16, NIB_HAS_ZERO_POINTS}, plain(NIB_BF16)},
    };
    for (int i = 0; i < NIB_COUNT(cases); i++) {
        nib_weights_desc desc = layer(NIB_SM90, cases[i][0], cases[i][1]);
        nib_options options = {.layout = NIB_CONTIGUOUS};
        add_every_tile(&desc, options);
        desc.halves = NIB_HALVES_INTERLEAVED;
        options.layout = NIB_INDEXED;
        options.activation = NIB_ACT_SWIGLU_CLAMPED;
        add_every_tile(&desc, options);
    }
}

static void every_tile_of_gguf(void) {
    const nib_format pairs[][2] = {
        {NIB_Q5_K, NIB_Q8_1}, {NIB_Q6_K, NIB_F16}, {NIB_IQ4_XS, NIB_BF16}, {NIB_IQ2_XS, NIB_Q8_1}};
    for (int i = 0; i < NIB_COUNT(pairs); i++) {
        nib_weights_desc desc = layer(NIB_SM90, plain(pairs[i][0]), plain(pairs[i][1]));
        add_every_tile(&desc, (nib_options){0});
    }
}

static void every_tile_of_ampere(void) {
    const nib_encoding cases[][2] = {
        {plain(NIB_NVFP4), plain(NIB_F16)},
        {{NIB_INT4, 128, 1, NIB_F16, NIB_HAS_ZERO_POINTS}, plain(NIB_F16)},
        {plain(NIB_Q5_K), plain(NIB_F16)},
        {plain(NIB_INT8), plain(NIB_INT8)},
    };
    for (int i = 0; i < NIB_COUNT(cases); i++) {
        nib_weights_desc desc = layer(NIB_SM80, cases[i][0], cases[i][1]);
        add_every_tile(&desc, (nib_options){0});
        desc.target = i % 2 ? NIB_SM75 : NIB_SM89;
        add_every_tile(&desc, (nib_options){.layout = i < 2 ? NIB_INDEXED : NIB_DENSE});
    }
    const nib_encoding fp8[][2] = {{FP8_BLOCKS, FP8_GROUPS}, {plain(NIB_MXFP4), plain(NIB_MXFP8)}};
    for (int i = 0; i < NIB_COUNT(fp8); i++) {
        nib_weights_desc desc = layer(NIB_SM89, fp8[i][0], fp8[i][1]);
        add_every_tile(&desc, (nib_options){0});
        desc.target = NIB_SM120;
        add_every_tile(&desc, (nib_options){.layout = NIB_INDEXED});
    }
}

static void every_tile_of_pascal(void) {
    const nib_format types[] = {NIB_Q5_K, NIB_Q6_K, NIB_Q8_0, NIB_NVFP4};
    for (int i = 0; i < 2 * NIB_COUNT(types); i++) {
        nib_weights_desc desc =
            layer(i % 2 ? NIB_SM61 : NIB_SM60, plain(types[i / 2]), plain(NIB_Q8_1));
        add_every_tile(&desc, (nib_options){0});
    }
}

static void every_tile_of_blackwell(void) {
    const nib_format pairs[][2] = {
        {NIB_NVFP4, NIB_NVFP4}, {NIB_MXFP4, NIB_MXFP8}, {NIB_BF16, NIB_BF16}};
    for (int i = 0; i < NIB_COUNT(pairs); i++) {
        nib_weights_desc desc = layer(NIB_SM100, plain(pairs[i][0]), plain(pairs[i][1]));
        add_every_tile(&desc, (nib_options){0});
        desc.target = NIB_SM120;
        add_every_tile(&desc, (nib_options){0});
    }
}

static void usual(void) {
    every_pair_and_layout();
    gguf_pairs();
    scales_and_zero_points();
    undecoded_weights();
    every_row_count();
    epilogues();
    other_targets();
    blackwell();
    assert_selectors_exist();
}

typedef struct named_set {
    const char *name;
    void (*add)(void);
    bool always_whole;
} named_set;

static named_set sets[] = {
    {"usual", usual},
    {"pascal", pascal},
    {"every_tile", every_tile, true},
    {"every_tile_of_ampere", every_tile_of_ampere, true},
    {"every_tile_of_blackwell", every_tile_of_blackwell, true},
    {"every_tile_of_experts", every_tile_of_experts, true},
    {"every_tile_of_gguf", every_tile_of_gguf, true},
    {"every_tile_of_pascal", every_tile_of_pascal, true},
};

static void kernels_compile_cleanly(void **state) {
    const named_set *set = *state;
    set->add();
    if (!set->always_whole && !is_full_run())
        keep_covering_subset();
    check_specs();
}

int main(int argc, char **argv) {
    if (!has_compiler())
        return SKIPPED;
    if (argc == 1)
        report_skip("every tile", "slow: run by `make test-tiles`");
    const char *name = argc > 1 ? argv[1] : "usual";
    for (int i = 0; i < NIB_COUNT(sets); i++) {
        const struct CMUnitTest tests[] = {
            cmocka_unit_test_prestate(kernels_compile_cleanly, &sets[i])};
        if (!strcmp(sets[i].name, name))
            return cmocka_run_group_tests(tests, NULL, NULL);
    }
    fprintf(stderr, "there is no set of kernels named %s\n", name);
    return 2;
}
