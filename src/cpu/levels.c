#include "cpu/kernels.h"

static nib_cpu_level best_level(void) {
#ifdef __x86_64__
    /* Every processor with AVX2 and FMA has F16C. */
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
        return NIB_CPU_LEVEL_PORTABLE;
    if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
        !__builtin_cpu_supports("avx512vl"))
        return NIB_CPU_LEVEL_AVX2;
    if (!__builtin_cpu_supports("avx512vnni"))
        return NIB_CPU_LEVEL_AVX512;
    return __builtin_cpu_supports("avx512bf16") ? NIB_CPU_LEVEL_AVX512_BF16
                                                : NIB_CPU_LEVEL_AVX512_VNNI;
#else
    return NIB_CPU_LEVEL_PORTABLE;
#endif
}

nib_status cpu_choose_level(nib_cpu_level *level) {
    if (*level > best_level())
        return nib_set_error(NIB_ERROR_UNSUPPORTED,
                             "options->cpu_level is %s, which this processor lacks; its best is %s",
                             nib_cpu_level_name(*level), nib_cpu_level_name(best_level()));
    if (!*level)
        *level = best_level();
    return NIB_OK;
}

const cpu_kernels *cpu_kernels_of(const nib_options *options) {
    switch (options && options->cpu_level ? options->cpu_level : best_level()) {
#ifdef __x86_64__
    case NIB_CPU_LEVEL_AVX2:
        return &avx2_kernels;
    case NIB_CPU_LEVEL_AVX512:
        return &avx512_kernels;
    case NIB_CPU_LEVEL_AVX512_VNNI:
    case NIB_CPU_LEVEL_AVX512_BF16:
        return &avx512_vnni_kernels;
#endif
    default:
        return &portable_kernels;
    }
}
