/* The instruction-set levels, and which of them this processor has. */
#include "base/base.h"
#include "cpu/kernels.h"

enum { AVX2 = 1 << 0, AVX512 = 1 << 1, VNNI = 1 << 2, BF16 = 1 << 3 };

/* Best first. */
static const cpu_level LEVELS[] = {
#ifdef __x86_64__
    {NIB_CPU_LEVEL_AVX512_BF16, &avx512_vnni_kernels, AVX2 | AVX512 | VNNI | BF16, true, true},
    {NIB_CPU_LEVEL_AVX512_VNNI, &avx512_vnni_kernels, AVX2 | AVX512 | VNNI, .has_int8_route = true},
    {NIB_CPU_LEVEL_AVX512, &avx512_kernels, AVX2 | AVX512, .has_int8_route = true},
    {NIB_CPU_LEVEL_AVX2, &avx2_kernels, AVX2, .has_int8_route = true},
#endif
    {NIB_CPU_LEVEL_PORTABLE, &portable_kernels},
};

static unsigned features(void) {
#ifdef __x86_64__
#define HAS(name) (__builtin_cpu_supports(name) != 0)
    /* Every processor with AVX2 and FMA has F16C. */
    return AVX2 * (HAS("avx2") && HAS("fma")) |
           AVX512 * (HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl")) |
           VNNI * HAS("avx512vnni") | BF16 * HAS("avx512bf16");
#else
    return 0;
#endif
}

const cpu_level *cpu_level_of(const nib_options *options) {
    nib_cpu_level wanted = options ? options->cpu_level : NIB_CPU_LEVEL_AUTO;
    for (const cpu_level *level = LEVELS; level < LEVELS + NIB_COUNT(LEVELS); level++)
        if ((!wanted || wanted == level->name) && !(level->needs & ~features()))
            return level;
    return NULL;
}
