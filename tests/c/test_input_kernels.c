/* The input kernels compile for every generation, and keep their arrays in registers. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "cuda/input.h"

static void compile_cleanly(input_config config) {
    static const nib_target targets[] = {NIB_SM75, NIB_SM90, NIB_SM120};
    for (int i = 0; i < NIB_COUNT(targets); i++) {
        kernel_spec spec;
        config.target = targets[i];
        input_kernel_spec(&config, &spec);
        void *cubin = NULL;
        size_t bytes = 0;
        char *log = NULL;
        if (kernel_compile(&spec, &cubin, &bytes, &log) != NIB_OK)
            fail_msg("%s", nib_last_error());
        else if (!strstr(log, " 0 bytes stack frame, 0 bytes spill stores"))
            fail_msg("sm%d, %s: %s", targets[i], spec.defines, log);
        free(cubin);
        free(log);
    }
}

static void quantizers_stay_in_registers(void **state) {
    (void)state;
    static const input_config configs[] = {
        {.acts = {.format = NIB_MXFP4}},
        {.acts = {.format = NIB_NVFP4}, .activation = NIB_ACT_GELU},
        {.acts = {.format = NIB_MXFP8}, .activation = NIB_ACT_SWIGLU, .halves = NIB_HALVES_SPLIT},
        {.acts = {.format = NIB_INT8, .group = 128},
         .activation = NIB_ACT_SWIGLU_CLAMPED,
         .halves = NIB_HALVES_INTERLEAVED,
         .precise = true},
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
    };
    for (int i = 0; i < NIB_COUNT(configs); i++) {
        input_config config = configs[i];
        config.to_prepared = true;
        compile_cleanly(config);
    }
}

int main(void) {
    enum { SKIPPED = 77 };
    int32_t version;
    if (nib_compiler_version(&version) != NIB_OK) {
        print_message("skipped: %s\n", nib_last_error());
        return SKIPPED;
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(quantizers_stay_in_registers),
        cmocka_unit_test(conversions_stay_in_registers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
