/* The norm kernels compile for every generation, and keep their arrays in registers.
 *
 * `test_norm_kernels COUNT` also tries that many random norms, each in about a second. */
#include "compiling.h"
#include "cuda/norm.h"
#include "plan/plan.h"

typedef struct norm_case {
    nib_norm_desc desc;
    input_config image;
} norm_case;

static long random_cases;

static void compile_cleanly(norm_case c, nib_target target, norm_variant variant) {
    const profile *known = profile_of(target);
    norm_problem problem = {c.desc, .scale = {1, 0}};
    nib_norm_desc *desc = &problem.desc;
    desc->target = c.image.target = target;
    desc->x_type = desc->x_type ? desc->x_type : desc->type;
    desc->weight_type = desc->weight_type ? desc->weight_type : desc->type;
    desc->group = desc->group ? desc->group : desc->width;
    desc->image_cols = desc->image_cols ? desc->image_cols : desc->group;
    c.image.from_float = true;
    const input_config *image = c.image.acts.format ? &c.image : NULL;
    norm_tiling tiling = norm_tiling_of(desc, image, known, variant);
    kernel_spec spec;
    norm_kernel_spec(&problem, image, &tiling, &spec);
    assert_stays_in_registers(&spec);
}

static nib_norm_desc usual_norm(nib_mixing mixing, int streams, int width, nib_format type) {
    return (nib_norm_desc){.mixing = mixing,
                           .streams = streams,
                           .width = width,
                           .type = type,
                           .gate = mixing_has_gates(mixing) ? NIB_GATE_SIGMOID : NIB_GATE_GIVEN,
                           .weight_count = width};
}

static void usual_norms_stay_in_registers(void **state) {
    (void)state;
    const input_config mmq = {.acts = {NIB_MXFP4}, .mmq = NIB_MMQ_MXFP4};
    const input_config prepared = {
        .acts = {NIB_MXFP8}, .to_prepared = true, .form = {OPERAND_E4M3}};
    const norm_case cases[] = {
        {usual_norm(NIB_MIX_POST_COMBINED, 4, 4096, NIB_F32), mmq},
        {usual_norm(NIB_MIX_POST_COMBINED, 4, 4096, NIB_BF16), mmq},
        {usual_norm(NIB_MIX_POST, 16, 512, NIB_F32), mmq},
        {usual_norm(NIB_MIX_ADD, 1, 2880, NIB_BF16), prepared},
        {usual_norm(NIB_MIX_PRE, 4, 7168, NIB_BF16), {.acts = {NIB_NVFP4}, .rotation = 16}},
        {usual_norm(NIB_MIX_NONE, 1, 2304, NIB_F16), {.acts = {NIB_Q8_1}, .mmq = NIB_MMQ_DS4}},
    };
    const nib_target others[] = {oldest_target(), NIB_SM80, NIB_SM120};
    for (int i = 0; i < NIB_COUNT(cases); i++) {
        compile_cleanly(cases[i], NIB_SM90, NORM_MANY);
        compile_cleanly(cases[i], others[i % NIB_COUNT(others)], i / 2 % NORM_VARIANTS);
    }
}

static uint64_t seed = 1;

static int below(int count) {
    seed = seed * 6364136223846793005ULL + 1442695040888963407ULL;
    return (int)((seed >> 33) % (uint64_t)count);
}

#define ONE_OF(...) ((const int[]){__VA_ARGS__})[below(NIB_COUNT(((const int[]){__VA_ARGS__})))]

static input_config random_image(void) {
    static const input_config images[] = {
        {.acts = {NIB_FORMAT_NONE}},
        {.acts = {NIB_MXFP4}},
        {.acts = {NIB_NVFP4}},
        {.acts = {NIB_MXFP8}},
        {.acts = {NIB_FP8, 128}},
        {.acts = {NIB_INT8}},
        {.acts = {NIB_INT4}},
        {.acts = {NIB_Q8_1}},
        {.acts = {NIB_MXFP4}, .mmq = NIB_MMQ_MXFP4},
        {.acts = {NIB_Q8_1}, .mmq = NIB_MMQ_D2S6},
        {.acts = {NIB_MXFP4}, .to_prepared = true, .form = {OPERAND_E5M2}},
        {.acts = {NIB_MXFP8}, .to_prepared = true, .form = {OPERAND_F16, .quad_order = true}},
        {.acts = {NIB_NVFP4}, .to_prepared = true, .form = {OPERAND_BF16}},
        {.acts = {NIB_FP8, 128}, .to_prepared = true, .form = {OPERAND_F32}},
    };
    input_config image = images[below(NIB_COUNT(images))];
    image.rotation = ONE_OF(0, 0, 0, 16, 32);
    return image;
}

static norm_case random_case(void) {
    nib_mixing mixing = below(NIB_MIX_PRE_ELEMENTWISE + 1);
    int streams = ONE_OF(1, 2, 3, 4, 4, 6, 8, 12, 16);
    int width = ONE_OF(96, 256, 512, 768, 2304, 2880, 4096, 7168);
    nib_norm_desc desc = usual_norm(mixing, streams, width, ONE_OF(NIB_F32, NIB_BF16, NIB_F16));
    desc.x_type = ONE_OF(0, 0, NIB_F32, NIB_BF16);
    desc.weight_type = ONE_OF(0, NIB_F32);
    desc.group = ONE_OF(0, 1, 1, 2) == 1 ? width : ONE_OF(1, 2) == 1 ? streams * width : 0;
    if (!desc.group)
        desc.group = ONE_OF(6, 32, 256, 768);
    desc.weight_count = desc.group * ONE_OF(0, 1, 1, 4);
    desc.image_cols = ONE_OF(1, 2) == 1 || desc.group % 32 ? width : desc.group;
    return (norm_case){desc, random_image()};
}

static void random_norms_stay_in_registers(void **state) {
    (void)state;
    if (random_cases == 0)
        SKIP_TEST(SLOW);
    const nib_target targets[] = {oldest_target(), NIB_SM80,  NIB_SM89, NIB_SM90,
                                  NIB_SM90,        NIB_SM100, NIB_SM120};
    for (long i = 0; i < random_cases; i++) {
        norm_case c = random_case();
        nib_target target = targets[below(NIB_COUNT(targets))];
        compile_cleanly(c, target, below(NORM_VARIANTS));
    }
}

static void sinkhorn_steps_stay_in_registers(void **state) {
    (void)state;
    const nib_sinkhorn_desc descs[] = {{.target = oldest_target(), .streams = 3},
                                       {.target = NIB_SM90, .streams = NIB_MAX_MIXED_STREAMS}};
    for (int i = 0; i < NIB_COUNT(descs); i++) {
        kernel_spec spec = sinkhorn_spec(&descs[i]);
        assert_stays_in_registers(&spec);
    }
}

int main(int argc, char **argv) {
    if (!has_compiler())
        return SKIPPED;
    random_cases = argc > 1 ? strtol(argv[1], NULL, 10) : is_full_run() ? 6 : 0;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(usual_norms_stay_in_registers),
        cmocka_unit_test(random_norms_stay_in_registers),
        cmocka_unit_test(sinkhorn_steps_stay_in_registers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
