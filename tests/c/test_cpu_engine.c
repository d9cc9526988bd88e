/* What an engine with its own threads and layouts asks of the CPU. Each way in must give the bits
 * of the ordinary one. */
#include "format/codec.h"
#include "nibble.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

enum { N = 64, K = 128, EXPERTS = 3, TOKENS = 5, TOP_K = 2, SLOTS = TOKENS * TOP_K, WIDE = 7 };

#define SUCCEEDS(call) assert_string_equal((call) == NIB_OK ? "" : nib_last_error(), "")

#define FAILS(call, words)                                                                         \
    assert_string_equal((call) && strstr(nib_last_error(), words) ? (words) : nib_last_error(),    \
                        words)

static uint8_t random_byte(void) {
    static uint32_t state;
    return (state = state * 1664525 + 1013904223) >> 24;
}

/* The same FP4 matrix in standard form and as ggml's blocks. */
typedef struct fp4_pair {
    uint8_t codes[N * K / 2], scales[N * K / 16], blocks[N * K / 2 + N * K / 16];
    nib_matrix standard, gguf;
} fp4_pair;

static void make_pair(fp4_pair *p, nib_format format, int rows, int cols) {
    int group = format == NIB_MXFP4 ? 32 : 16, groups = format == NIB_MXFP4 ? 1 : 4;
    uint8_t *block = p->blocks;
    for (int i = 0; i < rows * cols / 2; i++)
        p->codes[i] = random_byte();
    for (int first = 0; first < rows * cols / group; first += groups) {
        for (int g = first; g < first + groups; g++) {
            p->scales[g] = format == NIB_MXFP4 ? 120 + random_byte() % 9 : random_byte() % 0x40;
            *block++ = p->scales[g];
        }
        for (int i = first * group; i < (first + groups) * group; i++)
            if (i % group < group / 2)
                *block++ = (p->codes[i / 2] >> i % 2 * 4 & 15) |
                           (p->codes[(i + group / 2) / 2] >> i % 2 * 4 & 15) << 4;
    }
    p->standard = (nib_matrix){sizeof(nib_matrix), {format},         .rows = rows,
                               .cols = cols,       .data = p->codes, .scales = p->scales};
    p->gguf = (nib_matrix){sizeof(nib_matrix), {format}, NIB_SCALES_GGUF, rows, cols, p->blocks};
}

typedef struct packed {
    _Alignas(16) uint8_t memory[EXPERTS * N * K];
    nib_weights *weights;
} packed;

static void create(packed *p, const nib_matrix *like, nib_format acts) {
    nib_weights_desc desc = {sizeof desc, NIB_CPU,    like->encoding, {acts},
                             EXPERTS,     like->rows, like->cols};
    memset(p->memory, 0, sizeof p->memory);
    SUCCEEDS(nib_weights_create(&desc, p->memory, sizeof p->memory, &p->weights));
}

static void pack_random(packed *p, int rows, int cols, nib_format acts) {
    static fp4_pair source;
    for (int expert = 0; expert < EXPERTS; expert++) {
        make_pair(&source, NIB_MXFP4, rows, cols);
        if (!expert)
            create(p, &source.standard, acts);
        SUCCEEDS(nib_pack(p->weights, expert, &source.standard, NULL, NULL));
    }
}

static void count_loops(void *loops, void (*task)(void *, int64_t), void *argument, int64_t count) {
    ++*(int *)loops;
    while (count--)
        task(argument, count);
}

static void check_blocks_of(nib_format format) {
    static fp4_pair p;
    static packed ordinary, from_blocks;
    static float values[2][N * K], row_scales[N];
    make_pair(&p, format, 37, K);
    if (format == NIB_NVFP4) { /* ggml's has no sign or NaN */
        p.blocks[0] |= 0x80;
        p.blocks[1] = 0x7F;
        p.scales[1] = 0;
    }
    SUCCEEDS(nib_dequantize(&p.standard, values[0]));
    SUCCEEDS(nib_dequantize(&p.gguf, values[1]));
    assert_memory_equal(values[0], values[1], sizeof values[0]);

    int32_t ranges[2];
    int loops = 0;
    create(&ordinary, &p.standard, NIB_Q8_1);
    create(&from_blocks, &p.gguf, NIB_Q8_1);
    SUCCEEDS(nib_weights_set_threads(from_blocks.weights, &(nib_threads){2, count_loops, &loops}));
    SUCCEEDS(nib_pack(ordinary.weights, 1, &p.standard, NULL, &ranges[0]));
    SUCCEEDS(nib_pack(from_blocks.weights, 1, &p.gguf, NULL, &ranges[1]));
    assert_memory_equal(ordinary.memory, from_blocks.memory, sizeof ordinary.memory);
    assert_int_equal(ranges[0], ranges[1]);
    assert_int_equal(loops, 1);

    memset(p.blocks, 0xFF, sizeof p.blocks);
    p.gguf.row_scales = row_scales;
    SUCCEEDS(nib_unpack(ordinary.weights, 1, &p.gguf, NULL));
    SUCCEEDS(nib_dequantize(&p.gguf, values[1]));
    assert_memory_equal(values[0], values[1], sizeof values[0]);

    if (format == NIB_NVFP4) {
        p.scales[3 * K / 16] |= 0x80;
        SUCCEEDS(nib_pack(ordinary.weights, 1, &p.standard, NULL, NULL));
        FAILS(nib_unpack(ordinary.weights, 1, &p.gguf, NULL), "row 3 has a negative or NaN scale");
    }

    p.gguf.scales = p.scales;
    FAILS(nib_dequantize(&p.gguf, values[1]), "matrix->scales is given");
    p.gguf.encoding.format = NIB_MXFP8;
    FAILS(nib_dequantize(&p.gguf, values[1]), "only for mxfp4 and nvfp4");
    nib_weights_destroy(ordinary.weights);
    nib_weights_destroy(from_blocks.weights);
}

static void ggmls_fp4_blocks_pack_on_the_callers_threads(void **state) {
    (void)state;
    check_blocks_of(NIB_MXFP4);
    check_blocks_of(NIB_NVFP4);
}

/* Each thing twice: as usual, and as an engine has it. */
static struct {
    uint16_t halves[TOKENS * K];
    float floats[TOKENS * K], y[2][SLOTS * K];
    int32_t ids[TOKENS][TOP_K], wide_ids[TOKENS][WIDE];
    nib_matrix x[2];
    _Alignas(16) char workspace[1 << 17];
} given;

static int fill_inputs(void **state) {
    (void)state;
    memset(&given, 0, sizeof given);
    for (int i = 0; i < TOKENS * K; i++) {
        given.floats[i] = (float)(random_byte() - 128) / 77;
        float_store(given.halves, i, NIB_BF16, given.floats[i]);
    }
    memset(given.wide_ids, 0xFF, sizeof given.wide_ids);
    for (int i = 0; i < SLOTS; i++)
        given.wide_ids[i / TOP_K][i % TOP_K] = given.ids[i / TOP_K][i % TOP_K] =
            random_byte() % EXPERTS;
    given.x[0] = (nib_matrix){
        sizeof(nib_matrix), {NIB_BF16}, .rows = TOKENS, .cols = K, .data = given.halves};
    given.x[1] = (nib_matrix){
        sizeof(nib_matrix), {NIB_F32}, .rows = TOKENS, .cols = K, .data = given.floats};
    return 0;
}

static void assert_same_results(void) {
    assert_true(given.y[0][0] != 0);
    assert_memory_equal(given.y[0], given.y[1], sizeof given.y[0]);
}

static void a_run_takes_f32_strided_ids_and_threads(void **state) {
    (void)state;
    static packed w;
    nib_op *op;
    int loops = 0;
    pack_random(&w, N, K, NIB_BF16);
    nib_options options = {sizeof options, NIB_F32, NIB_INDEXED, .takes_f32 = true};
    SUCCEEDS(nib_prepare(w.weights, &options, &op));
    nib_run_args args = {sizeof args,
                         SLOTS,
                         &given.x[0],
                         .y = given.y[0],
                         .routing = given.ids,
                         .top_k = TOP_K,
                         .workspace = given.workspace,
                         .workspace_bytes = sizeof given.workspace};
    SUCCEEDS(nib_run(op, &args));
    args.x = &given.x[1];
    args.y = given.y[1];
    args.routing = given.wide_ids;
    args.routing_cols = TOP_K;
    args.routing_stride = sizeof given.wide_ids[0];
    args.threads = &(nib_threads){3, count_loops, &loops};
    SUCCEEDS(nib_run(op, &args));
    assert_same_results();
    assert_int_not_equal(loops, 0);

    args.threads = &(nib_threads){-1};
    FAILS(nib_run(op, &args), "args->threads->count is -1");
    args.routing_stride = 4;
    FAILS(nib_run(op, &args), "args->routing_stride is 4");
    args.routing_cols = 3;
    FAILS(nib_run(op, &args), "multiple of args->routing_cols, 3");
    args.routing_cols = 0;
    FAILS(nib_run(op, &args), "args->routing_cols is 0");
    nib_op_destroy(op);
    nib_weights_destroy(w.weights);

    nib_weights_desc desc = {sizeof desc, NIB_SM90, {NIB_BF16}, {NIB_BF16}, 1, N, K};
    FAILS(nib_plan_for(&desc, &options, 1, &(nib_plan){sizeof(nib_plan)}), "only for the cpu");
}

static void check_layer_with(nib_format acts) {
    static packed up, down;
    nib_moe *moe;
    int loops = 0;
    pack_random(&up, N, K, acts);
    pack_random(&down, K, N, acts);
    nib_options options = {sizeof options, NIB_F32, .takes_f32 = true};
    SUCCEEDS(nib_moe_create(up.weights, down.weights, &(nib_moe_desc){sizeof(nib_moe_desc), TOP_K},
                            &options, &moe));
    nib_moe_args args = {sizeof args, &given.x[0], given.y[0], .ids = given.ids,
                         .workspace = given.workspace};
    SUCCEEDS(nib_moe_workspace_size(moe, TOKENS, &args.workspace_bytes));
    SUCCEEDS(nib_moe_run(moe, &args));
    args.x = &given.x[1];
    args.y = given.y[1];
    args.ids = given.wide_ids;
    args.ids_stride = sizeof given.wide_ids[0];
    args.threads = &(nib_threads){3, count_loops, &loops};
    SUCCEEDS(nib_moe_run(moe, &args));
    assert_same_results();
    assert_int_not_equal(loops, 0);
    nib_moe_destroy(moe);
    nib_weights_destroy(up.weights);
    nib_weights_destroy(down.weights);
}

static void so_does_a_layer(void **state) {
    (void)state;
    check_layer_with(NIB_BF16);
    for (int i = 0; i < TOKENS * K; i++) /* Quantised input is not rounded first. */
        given.floats[i] = float_load(given.halves, i, NIB_BF16);
    check_layer_with(NIB_Q8_1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ggmls_fp4_blocks_pack_on_the_callers_threads),
        cmocka_unit_test_setup(a_run_takes_f32_strided_ids_and_threads, fill_inputs),
        cmocka_unit_test_setup(so_does_a_layer, fill_inputs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
