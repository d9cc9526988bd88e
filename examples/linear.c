/* An MXFP4 layer on the CPU: pack, prepare, run. Build it with: cc linear.c -lnibble */
#include <nibble.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { N = 4, K = 64 };

static void check(nib_status status) {
    if (status != NIB_OK) {
        fprintf(stderr, "%s\n", nib_last_error());
        exit(1);
    }
}

int main(void) {
    /* As a checkpoint holds them: row n is 0.5, 1.5, 0.5, ... times 2^n. */
    uint8_t codes[N][K / 2], scales[N][K / 32];
    memset(codes, 0x31, sizeof codes);
    for (int n = 0; n < N; n++)
        memset(scales[n], 127 + n, sizeof scales[n]);
    uint16_t input[K];
    for (int k = 0; k < K; k++)
        input[k] = 0x3F80; /* 1 in BF16 */

    nib_matrix w = {sizeof w, {NIB_MXFP4}, .rows = N, .cols = K, .data = codes, .scales = scales};
    nib_matrix x = {sizeof x, {NIB_BF16}, .rows = 1, .cols = K, .data = input};
    nib_weights_desc desc = {sizeof desc, NIB_CPU, w.encoding, x.encoding, .n = N, .k = K};
    size_t bytes;
    void *memory;
    nib_weights *weights;
    check(nib_packed_size(&desc, &bytes));
    check(nib_alloc(desc.target, bytes, &memory));
    check(nib_weights_create(&desc, memory, bytes, &weights));
    check(nib_pack(weights, 0, &w, NULL, NULL));

    nib_op *op;
    float y[N];
    check(nib_prepare(weights, &(nib_options){sizeof(nib_options), .out_type = NIB_F32}, &op));
    nib_run_args args = {sizeof args, .m = 1, .x = &x, .y = y};
    check(nib_workspace_size(op, args.m, &args.workspace_bytes));
    check(nib_alloc(desc.target, args.workspace_bytes, &args.workspace));
    check(nib_run(op, &args));
    printf("y = %g %g %g %g\n", y[0], y[1], y[2], y[3]);

    nib_op_destroy(op);
    nib_weights_destroy(weights);
    nib_free(desc.target, args.workspace);
    nib_free(desc.target, memory);
    return 0;
}
