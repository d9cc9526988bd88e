/* A layer's own kernels compile for every generation, and keep their arrays in registers. */
#include "compiling.h"
#include "cuda/moe.h"

static void compile_cleanly(nib_target target, nib_format out_type) {
    kernel_spec specs[MOE_KERNELS];
    moe_specs(target, out_type, specs);
    for (int i = 0; i < MOE_KERNELS; i++)
        assert_stays_in_registers(&specs[i]);
}

static void kernels_stay_in_registers(void **state) {
    (void)state;
    compile_cleanly(oldest_target(), NIB_F16);
    compile_cleanly(NIB_SM90, NIB_BF16);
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
