#include "plan/plan.h"

enum { KIB = 1024 };

static const profile profiles[] = {
    {NIB_SM60, 56, 48 * KIB, 64 * KIB, 732e9, 19e12},        /* P100 */
    {NIB_SM61, 30, 48 * KIB, 96 * KIB, 347e9, 12e12},        /* P40, at its FP32 rate */
    {NIB_SM75, 40, 64 * KIB, 64 * KIB, 320e9, 65e12},        /* T4 */
    {NIB_SM80, 108, 163 * KIB, 164 * KIB, 2039e9, 312e12},   /* A100 */
    {NIB_SM86, 82, 99 * KIB, 100 * KIB, 936e9, 71e12},       /* RTX 3090 */
    {NIB_SM89, 128, 99 * KIB, 100 * KIB, 1008e9, 165e12},    /* RTX 4090 */
    {NIB_SM90, 132, 227 * KIB, 228 * KIB, 3352e9, 1070e12},  /* H100 SXM */
    {NIB_SM100, 148, 227 * KIB, 228 * KIB, 8000e9, 2250e12}, /* B200 */
    {NIB_SM103, 148, 227 * KIB, 228 * KIB, 8000e9, 2250e12}, /* B300 */
    {NIB_SM120, 170, 99 * KIB, 100 * KIB, 1792e9, 210e12},   /* RTX 5090 */
    {NIB_SM121, 48, 99 * KIB, 100 * KIB, 273e9, 100e12},     /* DGX Spark */
};

const profile *profile_of(nib_target target) {
    for (int i = 0; i < NIB_COUNT(profiles); i++)
        if (profiles[i].target == target)
            return &profiles[i];
    return NULL;
}

gemm_problem problem_of(const nib_weights_desc *desc, const nib_options *options,
                        const profile *gpu) {
    return (gemm_problem){desc, options, gpu, packing_of(desc)};
}
