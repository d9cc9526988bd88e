// The one primitive of the dot kernels: c plus the products of four pairs of signed bytes, modulo
// 2^32.
#pragma once

#include "common/base.cuh"

// GP100 has no DP4A, but its VMAD selects and extends a byte of each factor, so four are exact. The
// idea is from shinbunbun's llama-cpp-p100-patches.
//
// The compiler may give the result the register of an input that it has seen to be equal, or to be
// dead. So the running sum has a register of its own, and only the last step writes the result.
DEVICE int dot4_by_vmad(u32 a, u32 b, int c) {
    int result;
    asm("{.reg .s32 sum;"
        "vmad.s32.s32.s32 sum, %1.b0, %2.b0, %3;"
        "vmad.s32.s32.s32 sum, %1.b1, %2.b1, sum;"
        "vmad.s32.s32.s32 sum, %1.b2, %2.b2, sum;"
        "vmad.s32.s32.s32 %0, %1.b3, %2.b3, sum;}"
        : "=r"(result)
        : "r"(a), "r"(b), "r"(c));
    return result;
}

// FORCE_VMAD is for checking that form on later GPUs, where ptxas emulates it.
DEVICE int dot4(u32 a, u32 b, int c) {
#if __CUDA_ARCH__ == 600 || FORCE_VMAD
    return dot4_by_vmad(a, b, c);
#else
    int result;
    asm("dp4a.s32.s32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
#endif
}
