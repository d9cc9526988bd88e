// The VMAD form of the dot kernels' primitive, over arrays. In all but the first kernel the
// compiler can see that operands are equal, and so may give them one register.
#include "sm60/dot4.cuh"

#define FORM(name, expression)                                                                     \
    extern "C" __global__ void name(const int4 *cases, int *results) {                             \
        u32 index = blockIdx.x * blockDim.x + threadIdx.x;                                         \
        int a = cases[index].x, b = cases[index].y, c = cases[index].z;                            \
        results[index] = expression;                                                               \
    }

FORM(abc, dot4_by_vmad(a, b, c))
FORM(aac, dot4_by_vmad(a, a, c))
FORM(aba, dot4_by_vmad(a, b, a))
FORM(abb, dot4_by_vmad(a, b, b))
FORM(aaa, dot4_by_vmad(a, a, a))
