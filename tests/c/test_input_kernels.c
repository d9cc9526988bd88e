/* The input kernels compile for every generation, and keep their arrays in registers. */
#include "compiling.h"
#include "cuda/input.h"

/* Outside a full run, the configurations take the targets in turn. */
static void compile_cleanly(input_config config) {
    const nib_target targets[] = {oldest_target(), NIB_SM90, NIB_SM120};
    static int next;
    for (int i = 0; i < (is_full_run() ? NIB_COUNT(targets) : 1); i++) {
        kernel_spec spec;
        config.target = targets[next++ % NIB_COUNT(targets)];
        input_kernel_spec(&config, &spec);
        assert_stays_in_registers(&spec);
    }
}

static void quantizers_stay_in_registers(void **state) {
    (void)state;
    static const input_config configs[] = {
        {.acts = {.format = NIB_MXFP4}},
        {.acts = {.format = NIB_NVFP4}, .activation = {NIB_ACT_GELU}},
        {.acts = {.format = NIB_MXFP8}, .activation = {NIB_ACT_SWIGLU}, .halves = NIB_HALVES_SPLIT},
        {.acts = {.format = NIB_INT8, .group = 128},
         .activation = {NIB_ACT_SWIGLU_CLAMPED},
         .halves = NIB_HALVES_INTERLEAVED,
         .precise = true},
        {.acts = {.format = NIB_Q8_1}},
        {.acts = {.format = NIB_Q8_1}, .mmq = NIB_MMQ_D2S6, .rotation = 128},
    };
    for (int i = 0; i < NIB_COUNT(configs); i++) {
        input_config config = configs[i];
        config.from_float = true;
        compile_cleanly(config);
    }
}

static void conversions_stay_in_registers(void **state) {
    (void)state;
    static const input_config configs[] = {
        {.acts = {.format = NIB_MXFP4}, .form = {.operand = OPERAND_E5M2}},
        {.acts = {.format = NIB_MXFP8}, .form = {.operand = OPERAND_E4M3}},
        {.acts = {.format = NIB_MXFP8}, .form = {.operand = OPERAND_F16, .quad_order = true}},
        {.acts = {.format = NIB_INT4}, .form = {.operand = OPERAND_S8, .column_order = true}},
        {.acts = {.format = NIB_FP8}, .form = {.operand = OPERAND_F32}, .from_float = true},
        {.acts = {.format = NIB_Q8_1}, .form = {.operand = OPERAND_F16}},
    };
    for (int i = 0; i < NIB_COUNT(configs); i++) {
        input_config config = configs[i];
        config.to_prepared = true;
        compile_cleanly(config);
    }
}

int main(void) {
    if (!has_compiler())
        return SKIPPED;
    if (!is_full_run())
        report_skip("each kernel on each target", SLOW);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(quantizers_stay_in_registers),
        cmocka_unit_test(conversions_stay_in_registers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
