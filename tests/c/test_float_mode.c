/* Results do not depend on the caller's floating-point mode, and calls leave it as it was. */
#include "base/base.h"
#include "nibble_io.h"

#include <fenv.h>
#include <math.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

/* Large enough to wake the pool. */
enum { M = 8, N = 128, K = 512, BYTES = 4 * N * K };

#define SUCCEEDS(call) assert_string_equal((call) == NIB_OK ? "" : nib_last_error(), "")

typedef void (*mode_setter)(void);

static void usual(void) { fesetenv(FE_DFL_ENV); }
static void upward(void) { fesetround(FE_UPWARD); }
static void downward(void) { fesetround(FE_DOWNWARD); }
static void toward_zero(void) { fesetround(FE_TOWARDZERO); }
static void trapping(void) { feenableexcept(FE_ALL_EXCEPT); }

static void flushing(void) {
#ifdef __x86_64__
    _mm_setcsr(_mm_getcsr() | 0x8040); /* flush to zero, and denormals are zero */
#endif
}

static unsigned current_mode(void) {
#ifdef __x86_64__
    return _mm_getcsr();
#else
    return (unsigned)(fegetround() | fetestexcept(FE_ALL_EXCEPT));
#endif
}

/* Rows are ordinary, subnormal, ordinary with a block of zeros, and huge. */
static float source[N][K];

static int fill_source(void **state) {
    (void)state;
    for (int n = 0; n < N; n++)
        for (int k = 0; k < K; k++) {
            const float sizes[] = {1, 0x1p-130F, k < 32 ? 0 : 1, 0x1p100F};
            source[n][k] = sinf((float)(n * K + k)) * sizes[n % 4];
        }
    return 0;
}

typedef struct results {
    _Alignas(16) uint8_t codes[BYTES], scales[BYTES], packed[BYTES], mmq[BYTES];
    float row_scales[N], values[N][K], y[2][M][N], layer[M][K], normed[N][K], combination[N][16];
    float tensor_scales[N], read_scales[N];
} results;

/* A caller's threads, which are in the caller's mode. */
typedef struct share {
    mode_setter set;
    void (*task)(void *, int64_t);
    void *argument;
    int64_t count;
    bool mode_was_kept;
} share;

static void *run_share(void *argument) {
    share *s = argument;
    s->set();
    unsigned before = current_mode();
    for (int64_t i = 0; i < s->count; i++)
        s->task(s->argument, i);
    s->mode_was_kept = current_mode() == before;
    return NULL;
}

static void on_another_thread(void *set, void (*task)(void *, int64_t), void *argument,
                              int64_t count) {
    share s = {*(mode_setter *)set, task, argument, count};
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, run_share, &s), 0);
    pthread_join(thread, NULL);
    assert_true(s.mode_was_kept);
}

static _Alignas(16) uint8_t workspace[BYTES], down_memory[BYTES];

static nib_matrix source_rows(int64_t rows, int64_t cols) {
    return (nib_matrix){sizeof(nib_matrix), {NIB_F32}, .rows = rows, .cols = cols, .data = source};
}

static nib_weights *quantize_and_pack(nib_format format, nib_format acts, results *r) {
    nib_matrix x = source_rows(N, K);
    nib_matrix w = {sizeof w, {format}, .rows = N, .cols = K, .data = r->codes};
    w.scales = format == NIB_INT8 ? NULL : r->scales;
    w.row_scales = format == NIB_INT8 || format == NIB_NVFP4 ? r->row_scales : NULL;
    nib_quantizer *quantizer;
    SUCCEEDS(nib_quantizer_create(
        &(nib_quantizer_desc){sizeof(nib_quantizer_desc), NIB_CPU, {format}}, &quantizer));
    SUCCEEDS(nib_quantize(quantizer, &x, &w, NULL));
    nib_quantizer_destroy(quantizer);
    SUCCEEDS(nib_dequantize(&w, r->values[0]));

    nib_weights_desc desc = {sizeof desc, NIB_CPU, {format}, {acts}, 1, N, K};
    nib_weights *weights;
    SUCCEEDS(nib_weights_create(&desc, r->packed, BYTES, &weights));
    SUCCEEDS(nib_pack(weights, 0, &w, NULL, NULL));
    return weights;
}

static void multiply(nib_weights *weights, mode_setter set, results *r) {
    nib_matrix x = source_rows(M, K);
    for (int own_threads = 0; own_threads < 2; own_threads++) {
        nib_options options = {sizeof options,
                               NIB_F32,
                               .activation = NIB_ACT_GELU,
                               .cpu_threads = 3,
                               .parallel_for = own_threads ? on_another_thread : NULL,
                               .parallel_context = &set};
        nib_op *op;
        SUCCEEDS(nib_prepare(weights, &options, &op));
        SUCCEEDS(nib_run(op, &(nib_run_args){sizeof(nib_run_args), M, &x, .y = r->y[own_threads],
                                             .workspace = workspace, .workspace_bytes = BYTES}));
        nib_op_destroy(op);
    }
}

static void run_layer(nib_weights *gate_up, results *r) {
    nib_matrix x = source_rows(M, K), w = source_rows(K, N), logits = source_rows(M, 4);
    static uint8_t tokens[M][2 * K];
    memset(tokens, 0x3C, sizeof tokens);
    x.encoding.format = NIB_BF16;
    x.data = tokens;
    w.encoding.format = NIB_INT8;
    nib_weights_desc desc = {sizeof desc, NIB_CPU, {NIB_INT8}, {NIB_BF16}, 1, K, N};
    nib_weights *down;
    nib_moe *moe;
    SUCCEEDS(nib_weights_create(&desc, down_memory, BYTES, &down));
    SUCCEEDS(nib_pack(down, 0, &w, NULL, NULL));
    SUCCEEDS(nib_moe_create(gate_up, down, &(nib_moe_desc){sizeof(nib_moe_desc), 4}, NULL, &moe));
    SUCCEEDS(nib_moe_run(moe, &(nib_moe_args){sizeof(nib_moe_args), &x, r->layer, .logits = &logits,
                                              .workspace = workspace, .workspace_bytes = BYTES}));
    nib_moe_destroy(moe);
    nib_weights_destroy(down);
}

static void run_the_rest(results *r) {
    nib_norm *norm;
    SUCCEEDS(nib_norm_create(
        &(nib_norm_desc){sizeof(nib_norm_desc), .width = K, .epsilon = 0x1p-140F}, &norm));
    SUCCEEDS(nib_norm_run(norm, &(nib_norm_args){sizeof(nib_norm_args), N, .residual = {source},
                                                 .f32 = {r->normed}, .workspace = workspace,
                                                 .workspace_bytes = BYTES}));
    nib_norm_destroy(norm);

    nib_sinkhorn *sinkhorn;
    SUCCEEDS(nib_sinkhorn_create(&(nib_sinkhorn_desc){sizeof(nib_sinkhorn_desc), NIB_CPU, 4, 20},
                                 &sinkhorn));
    SUCCEEDS(
        nib_sinkhorn_run(sinkhorn, &(nib_sinkhorn_args){sizeof(nib_sinkhorn_args), N, source[0],
                                                        .combination = r->combination[0]}));
    nib_sinkhorn_destroy(sinkhorn);

    nib_matrix x = source_rows(M, K);
    nib_quantizer *quantizer;
    SUCCEEDS(nib_quantizer_create(
        &(nib_quantizer_desc){sizeof(nib_quantizer_desc), NIB_CPU, {NIB_Q8_1}, .mmq = NIB_MMQ_DS4},
        &quantizer));
    SUCCEEDS(nib_quantize_mmq(quantizer, &x, 1, r->mmq, BYTES, NULL));
    nib_quantizer_destroy(quantizer);

    nib_weights_desc desc = {sizeof desc, NIB_SM90, {NIB_MXFP4}, {NIB_BF16}, 1, N, K};
    SUCCEEDS(nib_plan_for(&desc, NULL, M, &(nib_plan){sizeof(nib_plan)}));
}

/* compressed-tensors' NVFP4 inverts the tensor scale on the way out, and again on the way in. */
static void store_and_read(results *r) {
    for (int n = 0; n < N; n++) {
        r->tensor_scales[n] = nib_recipe_tensor_scale(fabsf(source[n][1]));
        nib_matrix w = {sizeof w,
                        {NIB_NVFP4},
                        .rows = 1,
                        .cols = 16,
                        .data = r->codes,
                        .scales = r->scales,
                        .tensor_scales = &source[n / 4 * 4][2]};
        nib_model *stored, *again;
        SUCCEEDS(nib_matrix_store(&w, NIB_STORE_COMPRESSED_TENSORS, &stored));
        nib_tensor tensors[3];
        char names[3][32];
        for (int i = 0; i < NIB_COUNT(tensors); i++) {
            tensors[i].size = sizeof(nib_tensor);
            SUCCEEDS(nib_tensor_get(stored, i, &tensors[i]));
            snprintf(names[i], sizeof names[i], "a.%s", tensors[i].name);
            tensors[i].name = names[i];
        }
        nib_layer *layer;
        SUCCEEDS(nib_model_create("memory", tensors, NIB_COUNT(tensors), NULL, &again));
        SUCCEEDS(nib_layer_load(again, 0, 0, &layer));
        r->read_scales[n] = layer->weights->tensor_scales[0];
        nib_layer_free(layer);
        nib_model_close(again);
        nib_model_close(stored);
    }
}

static void compute(const nib_format pair[2], mode_setter set, results *r) {
    memset(r, 0, sizeof *r);
    usual();
    set();
    unsigned before = current_mode();
    run_the_rest(r);
    store_and_read(r);
    nib_weights *weights = quantize_and_pack(pair[0], pair[1], r);
    multiply(weights, set, r);
    run_layer(weights, r);
    nib_weights_destroy(weights);
    unsigned after = current_mode();
    usual();
    assert_int_equal(after, before);
}

static void every_mode_gives_the_same_bytes(void **state) {
    (void)state;
    static results want, got;
    const mode_setter modes[] = {upward, downward, toward_zero, flushing, trapping};
    const nib_format pairs[][2] = {
        {NIB_MXFP4, NIB_MXFP8}, {NIB_NVFP4, NIB_NVFP4}, {NIB_INT8, NIB_Q8_1}};
    for (int i = 0; i < NIB_COUNT(pairs); i++) {
        compute(pairs[i], usual, &want);
        for (int mode = 0; mode < NIB_COUNT(modes); mode++) {
            compute(pairs[i], modes[mode], &got);
            assert_int_equal(memcmp((const char *)&got, (const char *)&want, sizeof want), 0);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_mode_gives_the_same_bytes)};
    return cmocka_run_group_tests(tests, fill_source, NULL);
}
