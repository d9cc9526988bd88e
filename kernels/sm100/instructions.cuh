// The tcgen05 instructions, one to a function and with no arithmetic. An address in tensor memory
// is lane << 16 | column.
#pragma once

#include "common/base.cuh"

// By one whole warp. The address arrives in shared memory.
DEVICE void allocate_columns(u32 *address, int columns) {
    asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(
                     shared_address(address)),
                 "r"(columns)
                 : "memory");
}

DEVICE void allocate_no_more() {
    asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" ::: "memory");
}

DEVICE void free_columns(u32 address, int columns) {
    asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(address),
                 "r"(columns)
                 : "memory");
}

// An A fragment of mma.sync, to 16 lanes by 8 columns.
DEVICE void store_to_tensor(u32 address, const u32 a[4]) {
    asm volatile("tcgen05.st.sync.aligned.16x128b.x2.b32 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
}

// Two C fragments of mma.sync, from 16 lanes by 16 columns.
DEVICE void load_from_tensor(float4 c[2], u32 address) {
    asm volatile("tcgen05.ld.sync.aligned.16x256b.x2.b32 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8];"
                 : "=f"(c[0].x), "=f"(c[0].y), "=f"(c[0].z), "=f"(c[0].w), "=f"(c[1].x),
                   "=f"(c[1].y), "=f"(c[1].z), "=f"(c[1].w)
                 : "r"(address));
}

DEVICE void wait_for_tensor_stores() {
    asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory");
}
DEVICE void wait_for_tensor_loads() { asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory"); }
DEVICE void fence_before_signal() {
    asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}
DEVICE void fence_after_wait() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

// The rest are by one thread. This copies 512 bytes to 4 columns of each quarter of the lanes.
DEVICE void copy_scales(u32 address, u64 descriptor) {
    asm volatile("tcgen05.cp.cta_group::1.32x128b.warpx4 [%0], %1;" ::"r"(address), "l"(descriptor)
                 : "memory");
}

// Arrives once, when this thread's earlier copies and multiplications have finished.
DEVICE void commit_to(u64 *barrier) {
    asm volatile(
        "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(
            shared_address(barrier))
        : "memory");
}

#if OPERAND == OPERAND_MXFP8
#define TENSOR_KIND "mxf8f6f4.block_scale.block32"
#elif OPERAND == OPERAND_FP4 && X_GROUP == 32
#define TENSOR_KIND "mxf4.block_scale.block32"
#elif OPERAND == OPERAND_FP4
#define TENSOR_KIND "mxf4nvf4.block_scale.block16"
#elif OPERAND == OPERAND_E4M3
#define TENSOR_KIND "f8f6f4"
#else
#define TENSOR_KIND "f16"
#endif

#if OPERAND_IS_SCALED(OPERAND)
#define TENSOR_SCALES "[%5], [%6], "
#else
#define TENSOR_SCALES ""
#endif

// D = A * B, plus D if `accumulate`. All but B are in tensor memory.
DEVICE void tensor_mma(u32 d, u32 a, u64 b, u32 instruction, bool accumulate, u32 a_scales,
                       u32 b_scales) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %4, 0; tcgen05.mma.cta_group::1.kind::" TENSOR_KIND
                 " [%0], [%1], %2, %3, " TENSOR_SCALES "p;}" ::"r"(d),
                 "r"(a), "l"(b), "r"(instruction), "r"((u32)accumulate), "r"(a_scales),
                 "r"(b_scales)
                 : "memory");
}
