/* A mixture-of-experts layer on the CPU, from router logits. Build it with: cc moe.c -lnibble */
#include <nibble.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { EXPERTS = 4, TOP_K = 2, HIDDEN = 64, WIDTH = 32, TOKENS = 2 };

static void check(nib_status status) {
    if (status != NIB_OK) {
        fprintf(stderr, "%s\n", nib_last_error());
        exit(1);
    }
}

/* MXFP4 weights that are all 2^(exponent + step * e) in expert e. One buffer serves each in turn.
 */
static nib_weights *pack(int n, int k, nib_halves halves, int exponent, int step, void **memory) {
    uint8_t codes[2 * WIDTH * HIDDEN / 2], scales[2 * WIDTH * HIDDEN / 32];
    nib_matrix w = {sizeof w, {NIB_MXFP4}, .rows = n, .cols = k, .data = codes, .scales = scales};
    nib_weights_desc desc = {sizeof desc, NIB_CPU, w.encoding, {NIB_BF16}, EXPERTS, n, k, halves};
    size_t bytes;
    nib_weights *weights;
    check(nib_packed_size(&desc, &bytes));
    check(nib_alloc(desc.target, bytes, memory));
    check(nib_weights_create(&desc, *memory, bytes, &weights));
    for (int e = 0; e < EXPERTS; e++) {
        memset(codes, 0x22, sizeof codes);
        memset(scales, 127 + exponent + step * e, sizeof scales);
        check(nib_pack(weights, e, &w, NULL, NULL));
    }
    return weights;
}

int main(void) {
    /* On input of ones, every gate and up value is 16, and expert e gives 2^e. */
    void *memory[3];
    nib_weights *gate_up = pack(2 * WIDTH, HIDDEN, NIB_HALVES_SPLIT, -2, 0, &memory[0]);
    nib_weights *down = pack(HIDDEN, WIDTH, NIB_HALVES_NONE, -13, 1, &memory[1]);

    nib_moe *moe;
    nib_moe_desc desc = {sizeof desc, TOP_K};
    nib_options options = {sizeof options, .out_type = NIB_F32, .activation = NIB_ACT_SWIGLU};
    check(nib_moe_create(gate_up, down, &desc, &options, &moe));

    uint16_t input[TOKENS * HIDDEN];
    for (int i = 0; i < TOKENS * HIDDEN; i++)
        input[i] = 0x3F80; /* 1 in BF16 */
    float scores[TOKENS][EXPERTS] = {{3, 3, 0, -1}, {-2, 5, 1, 5}}, y[TOKENS][HIDDEN];
    nib_matrix x = {sizeof x, {NIB_BF16}, .rows = TOKENS, .cols = HIDDEN, .data = input};
    nib_matrix logits = {sizeof logits, {NIB_F32}, .rows = TOKENS, .cols = EXPERTS, .data = scores};
    nib_moe_args args = {sizeof args, &x, y, .logits = &logits};
    check(nib_moe_workspace_size(moe, TOKENS, &args.workspace_bytes));
    check(nib_alloc(NIB_CPU, args.workspace_bytes, &memory[2]));
    args.workspace = memory[2];
    check(nib_moe_run(moe, &args));
    printf("y = %g %g\n", y[0][0], y[1][0]); /* (1 + 2) / 2 and (2 + 8) / 2 */

    nib_moe_destroy(moe);
    nib_weights_destroy(gate_up);
    nib_weights_destroy(down);
    for (int i = 0; i < 3; i++)
        nib_free(NIB_CPU, memory[i]);
    return 0;
}
