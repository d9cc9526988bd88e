/* A layer's own kernels compile for every generation, and keep their arrays in registers. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "cuda/moe.h"

static void compile_cleanly(nib_target target, nib_format out_type) {
    kernel_spec specs[MOE_KERNELS];
    moe_specs(target, out_type, specs);
    for (int i = 0; i < MOE_KERNELS; i++) {
        void *cubin = NULL;
        size_t bytes = 0;
        char *log = NULL;
        if (kernel_compile(&specs[i], &cubin, &bytes, &log) != NIB_OK)
            fail_msg("%s", nib_last_error());
        else if (!strstr(log, " 0 bytes stack frame, 0 bytes spill stores"))
            fail_msg("sm%d, %s %s: %s", target, specs[i].source, specs[i].defines, log);
        free(cubin);
        free(log);
    }
}

static void kernels_stay_in_registers(void **state) {
    (void)state;
    compile_cleanly(NIB_SM75, NIB_F16);
    compile_cleanly(NIB_SM80, NIB_F32);
    compile_cleanly(NIB_SM90, NIB_BF16);
}

int main(void) {
    enum { SKIPPED = 77 };
    int32_t version;
    if (nib_compiler_version(&version) != NIB_OK) {
        print_message("skipped: %s\n", nib_last_error());
        return SKIPPED;
    }
    const struct CMUnitTest tests[] = {cmocka_unit_test(kernels_stay_in_registers)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
