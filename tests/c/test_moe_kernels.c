/* A layer's own kernels compile for every generation, and keep their arrays in registers. */
#include "compiling.h"
#include "cuda/moe.h"
#include "plan/families/gemv.h"

static void compile_cleanly(nib_target target, nib_format out_type) {
    kernel_spec specs[MOE_GEMV_SUM];
    moe_specs(target, out_type, specs);
    for (int i = 0; i < MOE_GEMV_SUM; i++)
        assert_stays_in_registers(&specs[i]);
}

static void compile_gemv_sum(nib_format weights, nib_format acts) {
    nib_weights_desc desc = {.target = NIB_SM90, .n = 2048, .k = 768, .experts = 128};
    desc.weights = (nib_encoding){weights, format_get(weights)->block, 1, NIB_F32};
    desc.acts = (nib_encoding){acts, format_get(acts)->block, 1, NIB_F32};
    nib_options options = {.layout = NIB_INDEXED, .out_type = NIB_BF16};
    gemm_problem problem = problem_of(&desc, &options, profile_of(NIB_SM90));
    gemm_plan plan;
    kernel_spec spec;
    assert_true(gemv_sum_plan(&problem, &problem, 8, &plan, &spec));
    assert_stays_in_registers(&spec);
}

static void kernels_stay_in_registers(void **state) {
    (void)state;
    compile_cleanly(oldest_target(), NIB_F16);
    compile_cleanly(NIB_SM90, NIB_BF16);
    compile_gemv_sum(NIB_NVFP4, NIB_NVFP4);
    compile_gemv_sum(NIB_FP8, NIB_FP8);
    if (is_full_run())
        compile_cleanly(NIB_SM80, NIB_F32);
    else
        report_skip("sm80", SLOW);
}

int main(void) {
    if (!has_compiler())
        return SKIPPED;
    const struct CMUnitTest tests[] = {cmocka_unit_test(kernels_stay_in_registers)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
