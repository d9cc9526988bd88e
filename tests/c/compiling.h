/* What the tests that only compile kernels share. */
#ifndef NIB_TESTS_COMPILING_H
#define NIB_TESTS_COMPILING_H

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "cuda/gpu.h"
#include "skipping.h"

static inline bool has_compiler(void) {
    int32_t version;
    if (nib_compiler_version(&version) == NIB_OK)
        return true;
    puts(nib_last_error());
    report_skip("every test", "no NVRTC");
    return false;
}

/* NVRTC 13 has dropped Pascal. */
static inline nib_target oldest_target(void) {
    int32_t version = 0;
    nib_compiler_version(&version);
    return version < 13000 ? NIB_SM60 : NIB_SM75;
}

static inline void assert_stays_in_registers(const kernel_spec *spec) {
    void *cubin = NULL;
    size_t bytes = 0;
    char *log = NULL;
    if (kernel_compile(spec, &cubin, &bytes, &log) != NIB_OK)
        fail_msg("sm%d, %s: %s", spec->target, spec->defines, nib_last_error());
    else if (!strstr(log, " 0 bytes stack frame, 0 bytes spill stores"))
        fail_msg("sm%d, %s %s: %s", spec->target, spec->source, spec->defines, log);
    free(cubin);
    free(log);
}

#endif
