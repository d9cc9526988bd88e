/* A residual add and an RMS norm that write an MXFP4 layer's input, on the CPU. */
#include <nibble.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { K = 64 };

static void check(nib_status status) {
    if (status != NIB_OK) {
        fprintf(stderr, "%s\n", nib_last_error());
        exit(1);
    }
}

static void *allocate(size_t bytes) {
    void *memory;
    check(nib_alloc(NIB_CPU, bytes, &memory));
    return memory;
}

int main(void) {
    /* One row of weights that are all 1. */
    uint8_t codes[K / 2], scales[] = {127, 127};
    memset(codes, 0x22, sizeof codes);
    nib_matrix w = {sizeof w, {NIB_MXFP4}, .rows = 1, .cols = K, .data = codes, .scales = scales};
    nib_weights_desc layer = {sizeof layer, NIB_CPU, w.encoding, {NIB_MXFP8}, .n = 1, .k = K};
    size_t bytes;
    check(nib_packed_size(&layer, &bytes));
    void *packed = allocate(bytes);
    nib_weights *weights;
    nib_op *op;
    check(nib_weights_create(&layer, packed, bytes, &weights));
    check(nib_pack(weights, 0, &w, NULL, NULL));
    check(nib_prepare(weights, &(nib_options){sizeof(nib_options), .out_type = NIB_F32}, &op));

    nib_quantizer *quantizer;
    nib_norm *norm;
    nib_quantizer_desc image = {sizeof image, NIB_CPU, layer.acts, .consumer = op};
    check(nib_quantizer_create(&image, &quantizer));
    nib_norm_desc desc = {sizeof desc,      NIB_CPU,           NIB_MIX_ADD,           .width = K,
                          .epsilon = 1e-6F, .weight_count = K, .quantizer = quantizer};
    check(nib_norm_create(&desc, &norm));

    /* Every handle keeps alive what it needs. */
    nib_quantizer_destroy(quantizer);
    nib_weights_destroy(weights);

    float residual[K], x[K], weight[K], y;
    for (int k = 0; k < K; k++)
        residual[k] = 5, x[k] = 2, weight[k] = 0.5F;
    nib_norm_args args = {sizeof args, .tokens = 1,      .residual = {residual},
                          .x = {x},    .weight = weight, .mixed = {residual}};
    check(nib_prepared_size(op, args.tokens, &args.image_bytes));
    args.image = allocate(args.image_bytes);
    nib_norm_plan plan = {sizeof plan};
    check(nib_norm_plan_for(norm, &args, &plan));
    nib_run_args run = {sizeof run, .m = args.tokens, .prepared = args.image, .y = &y};
    check(nib_workspace_size(op, run.m, &bytes));
    bytes = bytes > plan.workspace_bytes ? bytes : plan.workspace_bytes;
    args.workspace = run.workspace = allocate(bytes);
    args.workspace_bytes = run.workspace_bytes = bytes;

    check(nib_norm_run(norm, &args));
    check(nib_run(op, &run));
    printf("residual = %g, y = %g\n", residual[0], y);

    nib_norm_destroy(norm);
    nib_op_destroy(op);
    nib_free(NIB_CPU, args.workspace);
    nib_free(NIB_CPU, args.image);
    nib_free(NIB_CPU, packed);
    return 0;
}
