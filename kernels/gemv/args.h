/* Arguments and limits of the gemv kernels. Valid as C and as CUDA C. */
#ifndef NIB_KERNEL_GEMV_ARGS_H
#define NIB_KERNEL_GEMV_ARGS_H

#include "input/args.h"
#include "routing/args.h"

enum {
    GEMV_WARPS = 16,
    GEMV_GROUP_SLOTS = 32,           /* at most, since a lane holds each */
    GEMV_RUNS = 32 * GEMV_WARPS / 8, /* of a block at most, since eight threads finish each */
    GEMV_STAGES = 8,                 /* at most */
    GEMV_HEADER_BYTES =
        64 * (GEMV_RUNS + GEMV_WARPS) + 8 * GEMV_WARPS * GEMV_STAGES + 8 * GEMV_GROUP_SLOTS,
};

/* The blocks of one blockIdx.x share a group of `group_slots` neighbouring slots. */
typedef struct gemv_args {
    expert_ids ids;
    int group_slots;
    unsigned slot_clocks; /* see moe/gemv_sum.cu */
    choose_args choice;   /* with logits, of the only token, in place of ids */
    gemm_args gemm;
    input_args floats; /* with a `from`, the rows to quantise, in place of gemm.x */
} gemv_args;

#endif
