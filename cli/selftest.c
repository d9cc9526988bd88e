/* nibble selftest */
#include <math.h>

#include "product.h"

/* No tile divides N or these rows. K has several groups, and ends in a partial one. */
enum { TEST_N = 200, TEST_K = 736, TEST_EXPERTS = 3 };
static const struct {
    int64_t rows;
    nib_layout layout;
} cases[] = {
    {1, NIB_DENSE}, {13, NIB_INDEXED}, {21, NIB_MASKED}, {70, NIB_CONTIGUOUS}, {261, NIB_DENSE}};

typedef struct tally {
    int passed, failed;
} tally;

/* The format with every option that real checkpoints use. */
static nib_encoding with_groups(nib_format format, bool weights) {
    nib_encoding encoding = {.format = format};
    if (format == NIB_FP8 || format == NIB_INT8)
        encoding.group = 128;
    if (weights && format == NIB_FP8)
        encoding.group_rows = 128;
    if (weights && format >= NIB_INT2 && format <= NIB_INT8)
        encoding = (nib_encoding){
            .format = format, .group = 64, .scale_type = NIB_F16, .flags = NIB_HAS_ZERO_POINTS};
    return encoding;
}

static verdict test_case(const nib_weights_desc *desc, const nib_layer *layer,
                         const nib_options *options, int64_t rows) {
    verdict result = {.error = NAN, .limit = NAN};
    product *work = product_create(desc, layer, 1);
    if (product_prepare(work, options) != NIB_OK) {
        note("%s", nib_last_error());
        product_destroy(work);
        return result;
    }
    arena host = {.target = NIB_CPU};
    nib_matrix x = random_matrix(&host, desc->acts, rows, desc->k);
    nib_plan plan = product_bind(work, &x);
    void *y = product_run(work);
    result = reference_check(layer, &x, &plan, y, NIB_F32, 0);
    if (!result.passed)
        note("%s, %s, %" PRId64 " rows: Y[%" PRId64 ", %" PRId64 "] is off by %.2e of sum |x*w|",
             plan_label(&plan).text, nib_layout_name(options->layout), rows, result.row, result.col,
             result.error);
    free(y);
    arena_free(&host);
    product_destroy(work);
    return result;
}

static void test_kernel(nib_weights_desc desc, const nib_layer *layer, nib_options options,
                        tally *total) {
    char sizes[64] = "";
    verdict worst = {.passed = true};
    for (int i = 0; i < COUNT(cases); i++) {
        options.layout = cases[i].layout;
        desc.experts = options.layout == NIB_DENSE ? 1 : TEST_EXPERTS;
        options.max_m = cases[i].rows / (options.layout == NIB_MASKED ? TEST_EXPERTS : 1);
        nib_plan plan = {.size = sizeof plan};
        nib_status planned = nib_plan_for(&desc, &options, options.max_m, &plan);
        if (planned == NIB_ERROR_UNSUPPORTED)
            continue;
        check(planned);
        verdict result = test_case(&desc, layer, &options, cases[i].rows);
        snprintf(sizes + strlen(sizes), sizeof sizes - strlen(sizes), " %" PRId64, cases[i].rows);
        if (worst.passed && (!result.passed || result.error >= worst.error))
            worst = result;
    }
    if (!sizes[0])
        return;
    progress_clear();
    printf("%-4s  %-14s x %-8s  %-8s  error %.1e, limit %.1e, rows%s\n",
           worst.passed ? "ok" : "FAIL", encoding_label(&desc.weights).text,
           encoding_label(&desc.acts).text, nib_kernel_name(options.kernel), worst.error,
           worst.limit, sizes);
    fflush(stdout); /* a kernel that hangs is the one after the last line */
    total->passed += worst.passed;
    total->failed += !worst.passed;
}

static void test_encodings(const nib_weights_desc *desc, const nib_options *wanted, tally *total) {
    arena host = {.target = NIB_CPU};
    nib_matrix weights = random_matrix(&host, desc->weights, desc->n, desc->k);
    nib_matrix bias = random_matrix(&host, (nib_encoding){.format = NIB_BF16}, 1, desc->n);
    nib_layer layer = {.weights = &weights, .bias = bias.data, .bias_type = NIB_BF16};
    nib_options options = *wanted;
    options.out_type = NIB_F32;
    for (options.kernel = NIB_KERNEL_CPU; nib_kernel_name(options.kernel); options.kernel++)
        if ((!wanted->kernel || options.kernel == wanted->kernel) &&
            (options.kernel == NIB_KERNEL_CPU) == (desc->target == NIB_CPU))
            test_kernel(*desc, &layer, options, total);
    arena_free(&host);
}

/* With a scale per row, and then with groups if the pair has them. */
static void test_pair(nib_target target, nib_format weights, nib_format acts,
                      const nib_options *wanted, tally *total) {
    nib_weights_desc desc = {.size = sizeof desc,
                             .target = target,
                             .weights.format = weights,
                             .acts.format = acts,
                             .n = TEST_N,
                             .k = TEST_K};
    const gguf_block *block = gguf_block_of(weights);
    if (block)
        desc.k = ceil_div(TEST_K, block->cols) * block->cols;
    test_encodings(&desc, wanted, total);
    desc.weights = with_groups(weights, true);
    desc.acts = with_groups(acts, false);
    size_t bytes;
    if ((desc.weights.group || desc.acts.group) && nib_packed_size(&desc, &bytes) == NIB_OK)
        test_encodings(&desc, wanted, total);
}

static void test_everything(const nib_device *device, const arguments *args) {
    nib_format only_weights = format_option(args, OPT_WEIGHTS, NIB_FORMAT_NONE);
    nib_format only_acts = format_option(args, OPT_ACTS, NIB_FORMAT_NONE);
    nib_options wanted = plan_options(args);
    int formats = NIB_F32;
    while (nib_format_name((nib_format)formats))
        formats++;

    if (device->target != NIB_CPU)
        puts(machine_label(device).text);
    tally total = {0};
    for (int pair = 0; pair < formats * formats; pair++) {
        nib_format weights = (nib_format)(pair / formats), acts = (nib_format)(pair % formats);
        if ((only_weights && weights != only_weights) || (only_acts && acts != only_acts) ||
            nib_supports(device->target, weights, acts, NIB_DENSE) != NIB_OK)
            continue;
        progress(pair, (int64_t)formats * formats, nib_format_name(weights));
        test_pair(device->target, weights, acts, &wanted, &total);
    }
    progress_clear();
    if (total.passed + total.failed == 0)
        die(EXIT_BAD_INPUT, "no kernel on %s serves that choice, so nothing was checked",
            device->name);
    printf("%s: %d passed, %d failed\n", device->name, total.passed, total.failed);
    if (total.failed)
        die(EXIT_BAD_INPUT, "the self-test failed");
}

/* Gaussian weights whose size differs from row to row. */
static nib_matrix demo_weights(arena *host, int64_t n, int64_t k) {
    float *values = arena_alloc(host, (size_t)(n * k) * sizeof *values);
    for (int64_t row = 0; row < n; row++) {
        double deviation = 0.02 * exp(0.5 * random_normal());
        for (int64_t col = 0; col < k; col++)
            values[row * k + col] = (float)(deviation * random_normal());
    }
    return float_matrix(NIB_F32, n, k, values);
}

static double relative_rms_change(const nib_matrix *original, const nib_matrix *quantised) {
    double *row = allocate((size_t)original->cols, sizeof *row), change = 0, size = 0;
    const float *value = original->data;
    for (int64_t n = 0; n < original->rows; n++) {
        reference_row(quantised, n, row);
        for (int64_t k = 0; k < original->cols; k++, value++) {
            change += (row[k] - *value) * (row[k] - *value);
            size += (double)*value * *value;
        }
    }
    free(row);
    return sqrt(change / size);
}

static void demo(const nib_device *device) {
    enum { M = 16, N = 2048, K = 2048 };
    arena host = {.target = NIB_CPU};
    nib_matrix original = demo_weights(&host, N, K);
    nib_matrix weights = {.encoding.format = NIB_MXFP4, .rows = N, .cols = K};
    allocate_matrix(&host, &weights);
    quantize_on_host(&original, &weights);
    nib_matrix x = random_matrix(&host, (nib_encoding){.format = NIB_BF16}, M, K);

    nib_layer layer = {.weights = &weights};
    nib_weights_desc desc = describe_product(device->target, &weights, x.encoding);
    nib_options options = {.size = sizeof options, .out_type = NIB_F32, .max_m = M};
    product *work = product_create(&desc, &layer, 1);
    check(product_prepare(work, &options));
    nib_plan plan = product_bind(work, &x);
    void *y = product_run(work);
    verdict result = reference_check(&layer, &x, &plan, y, NIB_F32, 0);

    printf("layer   mxfp4 x bf16, M=%d N=%d K=%d; quantising changed the weights by %.1f%% RMS\n",
           M, N, K, 100 * relative_rms_change(&original, &weights));
    printf("device  %s\nkernel  %s\n", device->name, plan_label(&plan).text);
    printf("time    %.1f us, with warm caches\n", product_time(work, device->target ? 20 : 1));
    printf("error   %.1e of sum |x*w| at most, against float64 (limit %.1e): %s\n", result.error,
           result.limit, result.passed ? "ok" : "FAIL");
    free(y);
    product_destroy(work);
    arena_free(&host);
    if (!result.passed)
        die(EXIT_BAD_INPUT, "Y[%" PRId64 ", %" PRId64 "] is wrong", result.row, result.col);
}

void selftest_command(const arguments *args) {
    if (args->values[OPT_DEMO])
        refuse_options(args, ~(OPT(DEMO) | OPT(DEVICE)), "--demo");
    nib_device device = device_option(args);
    if (args->values[OPT_DEMO])
        demo(&device);
    else
        test_everything(&device, args);
}
