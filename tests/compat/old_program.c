/* A program that was written for 0.1, and passes every struct of both headers to the libraries.
 *
 * Its structs have garbage in their padding and after their end, as they may on a real stack. A
 * later field that is read from either place gives an error or a wrong value here. The weights are
 * powers of two, so each result is known exactly. Add nothing here that 0.1 lacks. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>
#include <nibble_io.h>

#include "../c/skipping.h"

enum { N = 8, K = 64, M = 3, EXPERTS = 2, BF16_ONE = 0x3F80 };

#define SUCCEEDS(call) ((call) == NIB_OK ? (void)0 : print_failure(#call))

static void print_failure(const char *call) { fail_msg("%s: %s", call, nib_last_error()); }

/* ---- Structs among garbage ---- */

#if __has_builtin(__builtin_clear_padding)
#define CLEAR_PADDING(pointer) __builtin_clear_padding(pointer)
#else
#define CLEAR_PADDING(pointer) (void)(pointer)
#endif

enum { SLOTS = 32, SLOT_BYTES = 1024 };

static uint8_t garbage;
static _Alignas(16) uint8_t slots[SLOTS][SLOT_BYTES];
static size_t sizes[SLOTS];
static int slots_used, padding_bytes;

/* Copies the bytes that `mask` marks into a slot that is full of garbage. */
static void *among_garbage(const void *value, const void *mask, size_t size) {
    assert_true(slots_used < SLOTS);
    uint8_t *slot = memset(slots[slots_used], garbage, SLOT_BYTES);
    sizes[slots_used++] = size;
    for (size_t i = 0; i < size; i++) {
        if (((const uint8_t *)mask)[i])
            memcpy(slot + i, (const uint8_t *)value + i, 1);
        else
            padding_bytes++;
    }
    return slot;
}

#define COPY_OF(type, ...)                                                                         \
    __extension__({                                                                                \
        type value_ = __VA_ARGS__, mask_;                                                          \
        memset(&mask_, 0xFF, sizeof mask_);                                                        \
        CLEAR_PADDING(&mask_);                                                                     \
        (type *)among_garbage(&value_, &mask_, sizeof value_);                                     \
    })

#define NEW(type, ...) COPY_OF(type, {sizeof(type), __VA_ARGS__})

static int nothing_was_written_past_a_struct(void **state) {
    (void)state;
    int written = 0;
    for (; slots_used > 0; slots_used--)
        for (size_t i = sizes[slots_used - 1]; i < SLOT_BYTES; i++)
            written |= slots[slots_used - 1][i] != garbage;
    return written;
}

/* ---- Layers ---- */

static _Alignas(256) uint8_t packed[2][1 << 16], workspace[1 << 22], image[1 << 14];

static void assert_all(const float *values, int count, float want) {
    for (int i = 0; i < count; i++)
        if (!(fabsf(values[i] - want) <= 1e-5F * want))
            fail_msg("value %d is %g, not %g", i, values[i], want);
}

static nib_matrix *ones(void) {
    static uint16_t values[M * K];
    for (int i = 0; i < M * K; i++)
        values[i] = BF16_ONE;
    return NEW(nib_matrix, {NIB_BF16}, .rows = M, .cols = K, .data = values);
}

/* Every weight of expert e is 2^(exponent + e). */
static nib_weights *pack(void *memory, nib_format acts, int n, nib_halves halves, int exponent) {
    uint8_t codes[2 * K * K / 2], scales[2 * K * K / 32];
    nib_matrix *w =
        NEW(nib_matrix, {NIB_MXFP4}, .rows = n, .cols = K, .data = codes, .scales = scales);
    int experts = n == N ? 1 : EXPERTS;
    nib_weights_desc *desc =
        NEW(nib_weights_desc, NIB_CPU, {NIB_MXFP4}, {acts}, experts, n, K, halves);
    size_t bytes;
    nib_weights *weights = NULL;
    SUCCEEDS(nib_packed_size(desc, &bytes));
    assert_true(bytes <= sizeof packed[0]);
    SUCCEEDS(nib_weights_create(desc, memory, bytes, &weights));
    memset(codes, 0x22, sizeof codes);
    for (int e = 0; e < experts; e++) {
        memset(scales, 127 + exponent + e, sizeof scales);
        SUCCEEDS(nib_pack(weights, e, w, NULL, NULL));
    }
    return weights;
}

/* Its weights are all 1. */
static nib_op *dense_op(nib_format acts) {
    nib_weights *weights = pack(packed[0], acts, N, NIB_HALVES_NONE, 0);
    nib_op *op = NULL;
    SUCCEEDS(nib_prepare(weights, NEW(nib_options, NIB_F32, .cpu_threads = 1), &op));
    nib_weights_destroy(weights);
    return op;
}

static void assert_runs(const nib_op *op, const nib_matrix *x, const void *prepared, float want) {
    float y[M * N];
    SUCCEEDS(nib_run(op, NEW(nib_run_args, M, x, prepared, y, .workspace = workspace,
                             .workspace_bytes = sizeof workspace)));
    assert_all(y, M * N, want);
}

static void a_dense_layer(void **state) {
    (void)state;
    nib_op *op = dense_op(NIB_BF16);
    assert_runs(op, ones(), NULL, K);
    nib_plan *plan = NEW(nib_plan);
    SUCCEEDS(nib_op_plan(op, M, 0, plan));
    assert_int_equal(plan->kernel, NIB_KERNEL_CPU);
    assert_int_equal(plan->size, sizeof *plan);
    nib_op_destroy(op);
}

static void unpacked_weights(void **state) {
    (void)state;
    nib_weights *weights = pack(packed[0], NIB_BF16, N, NIB_HALVES_NONE, 2);
    uint8_t codes[N * K / 2], scales[N * K / 32];
    float row_scales[N], values[N * K];
    nib_matrix *to = NEW(nib_matrix, {NIB_MXFP4}, .rows = N, .cols = K, .data = codes,
                         .scales = scales, .row_scales = row_scales);
    size_t data_bytes;
    SUCCEEDS(nib_matrix_bytes(to, &data_bytes, NULL));
    assert_int_equal(data_bytes, sizeof codes);
    SUCCEEDS(nib_unpack(weights, 0, to, NULL));
    SUCCEEDS(nib_dequantize(to, values));
    assert_all(values, N * K, 4);
    nib_weights_destroy(weights);
}

/* Gate and up are 32 in expert 0, and 64 in expert 1. The clamped form gives 7 * 8 * sigmoid. */
static void gated_experts(void **state) {
    (void)state;
    const nib_activation activations[] = {NIB_ACT_SWIGLU, NIB_ACT_SWIGLU_CLAMPED};
    const float wants[] = {64 * 64, 56 / (1 + expf(-1.702F * 7))};
    nib_weights *weights = pack(packed[0], NIB_BF16, 2 * K, NIB_HALVES_INTERLEAVED, -1);
    for (int i = 0; i < 2; i++) {
        nib_op *op = NULL;
        SUCCEEDS(nib_prepare(weights, NEW(nib_options, NIB_F32, NIB_INDEXED, activations[i]), &op));
        const int32_t ids[M] = {1, 1, 1};
        float y[M * K];
        SUCCEEDS(nib_run(op, NEW(nib_run_args, M, ones(), .y = y, .routing = ids,
                                 .workspace = workspace, .workspace_bytes = sizeof workspace)));
        assert_all(y, M * K, wants[i]);
        nib_op_destroy(op);
    }
    nib_weights_destroy(weights);
}

/* The experts give 32^2 * K / 2^16 = 1 and 64^2 * K / 2^15 = 8, and their logits tie. */
static void a_mixture_of_experts(void **state) {
    (void)state;
    nib_weights *gate_up = pack(packed[0], NIB_BF16, 2 * K, NIB_HALVES_SPLIT, -1);
    nib_weights *down = pack(packed[1], NIB_BF16, K, NIB_HALVES_NONE, -16);
    nib_moe *moe = NULL;
    SUCCEEDS(nib_moe_create(gate_up, down, NEW(nib_moe_desc, EXPERTS),
                            NEW(nib_options, NIB_F32, .activation = NIB_ACT_SWIGLU), &moe));
    float scores[M * EXPERTS] = {0}, y[M * K];
    nib_matrix *logits = NEW(nib_matrix, {NIB_F32}, .rows = M, .cols = EXPERTS, .data = scores);
    SUCCEEDS(nib_moe_run(moe, NEW(nib_moe_args, ones(), y, .logits = logits, .workspace = workspace,
                                  .workspace_bytes = sizeof workspace)));
    assert_all(y, M * K, 4.5F);
    nib_plan *first = NEW(nib_plan), *second = NEW(nib_plan);
    SUCCEEDS(nib_moe_plan(moe, M, 0, first, second));
    assert_true(first->kernel == NIB_KERNEL_CPU && second->kernel == NIB_KERNEL_CPU);
    nib_moe_destroy(moe);
    nib_weights_destroy(gate_up);
    nib_weights_destroy(down);
}

static void quantizers(void **state) {
    (void)state;
    nib_op *op = dense_op(NIB_MXFP8);
    nib_quantizer *quantizer = NULL;
    SUCCEEDS(nib_quantizer_create(NEW(nib_quantizer_desc, NIB_CPU, {NIB_MXFP8}, .consumer = op),
                                  &quantizer));
    SUCCEEDS(nib_quantize_prepared(quantizer, ones(), M, image, sizeof image, NULL));
    assert_runs(op, NULL, image, K);
    nib_quantizer_destroy(quantizer);
    nib_op_destroy(op);

    /* Gate and up are 16, and are clamped to 7. MXFP8 rounds the product to 56. */
    SUCCEEDS(nib_quantizer_create(NEW(nib_quantizer_desc, NIB_CPU, {NIB_MXFP8}, NIB_ROUND_CEIL,
                                      NIB_ACT_SWIGLU_CLAMPED, NIB_HALVES_SPLIT),
                                  &quantizer));
    float values[K];
    uint8_t codes[K / 2], scale;
    for (int k = 0; k < K; k++)
        values[k] = 16;
    nib_matrix *x = NEW(nib_matrix, {NIB_F32}, .rows = 1, .cols = K, .data = values);
    nib_matrix *to =
        NEW(nib_matrix, {NIB_MXFP8}, .rows = 1, .cols = K / 2, .data = codes, .scales = &scale);
    SUCCEEDS(nib_quantize(quantizer, x, to, NULL));
    SUCCEEDS(nib_dequantize(to, values));
    assert_all(values, K / 2, 56);
    nib_quantizer_destroy(quantizer);
}

static void a_norm(void **state) {
    (void)state;
    float residual[K], x[K], normalised[K];
    for (int k = 0; k < K; k++)
        residual[k] = 5, x[k] = 2;
    nib_affine *scale = COPY_OF(nib_affine, {2, 1});
    nib_norm *norm = NULL;
    SUCCEEDS(nib_norm_create(
        NEW(nib_norm_desc, NIB_CPU, NIB_MIX_ADD, .width = K, .epsilon = 1e-6F, .scale = scale),
        &norm));
    nib_norm_args *args =
        NEW(nib_norm_args, 1, .residual = {residual}, .x = {x}, .mixed = {residual},
            .f32 = {normalised}, .workspace = workspace, .workspace_bytes = sizeof workspace);
    nib_norm_plan *plan = NEW(nib_norm_plan, .workspace_bytes = SIZE_MAX);
    SUCCEEDS(nib_norm_plan_for(norm, args, plan));
    assert_true(plan->workspace_bytes <= sizeof workspace);
    SUCCEEDS(nib_norm_run(norm, args));
    assert_all(residual, K, 7);
    assert_all(normalised, K, 3);
    nib_norm_destroy(norm);
}

static void a_sinkhorn_step(void **state) {
    (void)state;
    nib_sinkhorn *sinkhorn = NULL;
    SUCCEEDS(nib_sinkhorn_create(NEW(nib_sinkhorn_desc, NIB_CPU, 4, 3, 1e-7F), &sinkhorn));
    float logits[4 * 4] = {0}, combination[4 * 4];
    SUCCEEDS(
        nib_sinkhorn_run(sinkhorn, NEW(nib_sinkhorn_args, 1, logits, .combination = combination)));
    assert_all(combination, 4 * 4, 0.25F);
    nib_sinkhorn_destroy(sinkhorn);
}

/* ---- Questions ---- */

static void plans_for_a_gpu(void **state) {
    (void)state;
    nib_weights_desc *desc = NEW(nib_weights_desc, NIB_SM90, {NIB_NVFP4}, {NIB_BF16}, 1, 512, 4096);
    nib_options *options = NEW(nib_options, .kernel = NIB_KERNEL_WGMMA, .stages = 3);
    nib_plan *best = NEW(nib_plan);
    SUCCEEDS(nib_plan_for(desc, options, 512, best));
    assert_true(best->kernel == NIB_KERNEL_WGMMA && best->stages == 3 && best->estimated_us > 0);

    typedef struct {
        nib_plan at[3];
    } three_plans;
    nib_plan *plans = COPY_OF(three_plans, {{{sizeof(nib_plan)}}})->at;
    int32_t count;
    SUCCEEDS(nib_plan_list(desc, options, 512, plans, 3, &count));
    assert_true(count >= 3);
    for (int i = 0; i < 3; i++)
        assert_true(plans[i].kernel == NIB_KERNEL_WGMMA && plans[i].stages == 3);
}

static void a_device(void **state) {
    (void)state;
    int32_t count = 0;
    nib_status status = nib_device_count(&count);
    nib_device *device = NEW(nib_device);
    assert_int_equal(nib_device_get(0, device), status);
    assert_true(status != NIB_OK || device->flops > 0);
}

static void a_checkpoint(void **state) {
    (void)state;
    nib_model *model = NULL;
    SUCCEEDS(nib_model_open(STORED "/save_pretrained-gpt_oss-mxfp4", &model));
    int64_t index = 0;
    nib_tensor *tensor = NEW(nib_tensor);
    SUCCEEDS(nib_tensor_find(model, "lm_head.weight", &index));
    SUCCEEDS(nib_tensor_get(model, index, tensor));
    assert_true(tensor->shape[0] == 16 && tensor->shape[1] == K && tensor->bytes == 2048);

    nib_experts_info *experts = NEW(nib_experts_info);
    nib_layer_info *info = NEW(nib_layer_info);
    SUCCEEDS(nib_experts_find(model, "model.layers.0.mlp", experts));
    SUCCEEDS(nib_layer_get(model, experts->gate_up, info));
    assert_true(info->encoding.format == NIB_MXFP4 && info->experts == EXPERTS && info->has_bias);
    assert_true(info->n == K && info->k == K && info->halves == NIB_HALVES_INTERLEAVED);

    /* A program may copy the library's matrix, and its `size` with it. */
    nib_layer *layer = NULL;
    SUCCEEDS(nib_layer_load(model, experts->gate_up, 1, &layer));
    assert_true(layer->bias && layer->bias_type == NIB_BF16 && layer->input_scale == 0);
    static float direct[K * K], copied[K * K];
    SUCCEEDS(nib_dequantize(layer->weights, direct));
    SUCCEEDS(nib_dequantize(COPY_OF(nib_matrix, *layer->weights), copied));
    assert_memory_equal(direct, copied, sizeof direct);
    nib_layer_free(layer);

    /* Both libraries keep one message, so libnibble was loaded only once. */
    assert_int_not_equal(nib_layer_find(model, "absent", &index), NIB_OK);
    assert_non_null(strstr(nib_last_error(), "absent"));
    nib_model_close(model);
}

int main(void) {
#define TEST(name) cmocka_unit_test_teardown(name, nothing_was_written_past_a_struct)
    const struct CMUnitTest tests[] = {
        TEST(a_dense_layer),   TEST(unpacked_weights),     TEST(gated_experts), TEST(quantizers),
        TEST(a_norm),          TEST(a_mixture_of_experts), TEST(a_device),      TEST(a_checkpoint),
        TEST(a_sinkhorn_step), TEST(plans_for_a_gpu),
    };
    /* 0x01 is a valid `true`, and 0xFF a NaN or -1. */
    const uint8_t fillers[] = {0x01, 0x41, 0xFF};
    int failures = 0;
    for (size_t i = 0; i < sizeof fillers; i++) {
        garbage = fillers[i];
        failures += cmocka_run_group_tests(tests, NULL, NULL);
    }
    if (padding_bytes == 0)
        report_skip("garbage in padding", "needs GCC 11 or later");
    return failures != 0;
}
