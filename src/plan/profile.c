#include "plan/profile.h"

#include "base/base.h"

enum {
    KIB = 1024,
    TURING = HAS_DP4A | HAS_F16_MMA,
    AMPERE = TURING | HAS_BF16_MMA | HAS_CP_ASYNC,
    SINCE_HOPPER = AMPERE | HAS_DEPENDENT_LAUNCH | HAS_BULK_PREFETCH,
    HOPPER = SINCE_HOPPER | HAS_CLUSTERS | HAS_WGMMA,
    BLACKWELL = SINCE_HOPPER | HAS_CLUSTERS | HAS_TENSOR_MEMORY | HAS_UNPROVEN_KERNELS,
    RTX_BLACKWELL = SINCE_HOPPER | HAS_SCALED_MMA | HAS_UNPROVEN_KERNELS,
};

/* A cubin runs on later minor versions of its major one, and an "f" cubin on its whole family. But
 * sm_90a code runs on 9.0 alone, and 10.1 is outside the sm_100f family. */
/* clang-format off */
static const profile profiles[] = {
    {NIB_SM60, 60, "sm60", "sm_60", 12000, 12999, 0, 64, 256, 0,
        56, 48 * KIB, 64 * KIB, 732e9, 19e12},       /* P100 */
    {NIB_SM61, 69, "sm61", "sm_61", 12000, 12999, HAS_DP4A, 128, 256, 0,
        30, 48 * KIB, 96 * KIB, 347e9, 12e12},       /* P40, at its FP32 rate */
    {NIB_SM75, 79, "sm75", "sm_75", 12000, 0, TURING, 64, 1024, 0,
        40, 64 * KIB, 64 * KIB, 320e9, 65e12},       /* T4 */
    {NIB_SM80, 85, "sm80", "sm_80", 12000, 0, AMPERE, 64, 2048, KIB,
        108, 163 * KIB, 164 * KIB, 2039e9, 312e12},  /* A100 */
    {NIB_SM86, 88, "sm86", "sm_86", 12000, 0, AMPERE, 64, 1024, KIB,
        82, 99 * KIB, 100 * KIB, 936e9, 71e12},      /* RTX 3090 */
    {NIB_SM89, 89, "sm89", "sm_89", 12000, 0, AMPERE, 64, 1024, KIB,
        128, 99 * KIB, 100 * KIB, 1008e9, 165e12},   /* RTX 4090 */
    {NIB_SM90, 90, "sm90", "sm_90a", 12000, 0, HOPPER, 64, 4096, KIB,
        132, 227 * KIB, 228 * KIB, 3352e9, 1070e12}, /* H100 SXM */
    {NIB_SM100, 100, "sm100", "sm_100f", 12090, 0, BLACKWELL, 64, 8192, KIB,
        148, 227 * KIB, 228 * KIB, 8000e9, 2250e12}, /* B200 */
    {NIB_SM103, 109, "sm103", "sm_100f", 12090, 0, BLACKWELL, 64, 8192, KIB,
        148, 227 * KIB, 228 * KIB, 8000e9, 2250e12}, /* B300 */
    {NIB_SM120, 120, "sm120", "sm_120f", 12090, 0, RTX_BLACKWELL, 64, 1024, KIB,
        170, 99 * KIB, 100 * KIB, 1792e9, 210e12},   /* RTX 5090 */
    {NIB_SM121, 129, "sm121", "sm_120f", 12090, 0, RTX_BLACKWELL, 64, 1024, KIB,
        48, 99 * KIB, 100 * KIB, 273e9, 100e12},     /* DGX Spark */
};
/* clang-format on */

const profile *profile_at(int index) {
    return index < NIB_COUNT(profiles) ? &profiles[index] : NULL;
}

const profile *profile_serving(int capability) {
    for (int i = 0; i < NIB_COUNT(profiles); i++)
        if ((int)profiles[i].target <= capability && capability <= profiles[i].last_capability)
            return &profiles[i];
    return NULL;
}

const profile *profile_of(nib_target target) {
    const profile *found = profile_serving((int)target);
    return found && found->target == target ? found : NULL;
}
