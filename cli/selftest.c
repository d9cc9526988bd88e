/* nibble selftest */
#include <math.h>

#include "product.h"

/* No tile divides N or these M. K has several groups, and ends in a partial one. */
enum { TEST_N = 200, TEST_K = 736 };
static const int64_t test_rows[] = {1, 13, 70, 261};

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

static void test_kernel(product *work, const nib_weights_desc *desc, const nib_layer *layer,
                        nib_kernel kernel, tally *total) {
    char sizes[64] = "";
    verdict worst = {.passed = true};
    for (int i = 0; i < COUNT(test_rows); i++) {
        int64_t m = test_rows[i];
        nib_options options = {
            .size = sizeof options, .out_type = NIB_F32, .kernel = kernel, .max_m = m};
        nib_plan plan = {.size = sizeof plan};
        nib_status planned = nib_plan_for(desc, &options, m, &plan);
        if (planned == NIB_ERROR_UNSUPPORTED)
            continue;
        check(planned);
        product_prepare(work, &options);
        arena host = {.target = NIB_CPU};
        nib_matrix x = random_matrix(&host, desc->acts, m, desc->k);
        plan = product_bind(work, &x);
        void *y = product_run(work);
        verdict result = reference_check(layer, &x, &plan, y, NIB_F32, 0);
        free(y);
        arena_free(&host);

        snprintf(sizes + strlen(sizes), sizeof sizes - strlen(sizes), " %" PRId64, m);
        if (!result.passed)
            note("%s, M = %" PRId64 ": Y[%" PRId64 ", %" PRId64 "] is off by %.2e of sum |x*w|",
                 plan_label(&plan).text, m, result.row, result.col, result.error);
        if (worst.passed && (!result.passed || result.error >= worst.error))
            worst = result;
    }
    if (!sizes[0])
        return;
    progress_clear();
    printf("%-4s  %-14s x %-8s  %-8s  error %.1e, limit %.1e, M =%s\n",
           worst.passed ? "ok" : "FAIL", encoding_label(&desc->weights).text,
           encoding_label(&desc->acts).text, nib_kernel_name(kernel), worst.error, worst.limit,
           sizes);
    total->passed += worst.passed;
    total->failed += !worst.passed;
}

static void test_encodings(const nib_weights_desc *desc, nib_kernel only, tally *total) {
    arena host = {.target = NIB_CPU};
    nib_matrix weights = random_matrix(&host, desc->weights, desc->n, desc->k);
    nib_matrix bias = random_matrix(&host, (nib_encoding){.format = NIB_BF16}, 1, desc->n);
    nib_layer layer = {.weights = &weights, .bias = bias.data, .bias_type = NIB_BF16};
    product *work = product_create(desc, &layer, 1);
    for (nib_kernel kernel = NIB_KERNEL_CPU; nib_kernel_name(kernel); kernel++)
        if ((only == NIB_KERNEL_AUTO || kernel == only) &&
            (kernel == NIB_KERNEL_CPU) == (desc->target == NIB_CPU))
            test_kernel(work, desc, &layer, kernel, total);
    product_destroy(work);
    arena_free(&host);
}

/* With a scale per row, and then with groups if the pair has them. */
static void test_pair(nib_target target, nib_format weights, nib_format acts, nib_kernel only,
                      tally *total) {
    nib_weights_desc desc = {.size = sizeof desc,
                             .target = target,
                             .weights.format = weights,
                             .acts.format = acts,
                             .n = TEST_N,
                             .k = TEST_K};
    test_encodings(&desc, only, total);
    desc.weights = with_groups(weights, true);
    desc.acts = with_groups(acts, false);
    size_t bytes;
    if ((desc.weights.group || desc.acts.group) && nib_packed_size(&desc, &bytes) == NIB_OK)
        test_encodings(&desc, only, total);
}

static void test_everything(const nib_device *device, const arguments *args) {
    nib_format only_weights = format_option(args, OPT_WEIGHTS, NIB_FORMAT_NONE);
    nib_format only_acts = format_option(args, OPT_ACTS, NIB_FORMAT_NONE);
    nib_kernel only_kernel = plan_options(args).kernel;
    int formats = NIB_F32;
    while (nib_format_name((nib_format)formats))
        formats++;

    tally total = {0};
    for (int pair = 0; pair < formats * formats; pair++) {
        nib_format weights = (nib_format)(pair / formats), acts = (nib_format)(pair % formats);
        if ((only_weights && weights != only_weights) || (only_acts && acts != only_acts) ||
            nib_supports(device->target, weights, acts, NIB_DENSE) != NIB_OK)
            continue;
        progress(pair, (int64_t)formats * formats, nib_format_name(weights));
        test_pair(device->target, weights, acts, only_kernel, &total);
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
    quantize_on_host(&original, &weights, NIB_ROUND_CEIL);
    nib_matrix x = random_matrix(&host, (nib_encoding){.format = NIB_BF16}, M, K);

    nib_layer layer = {.weights = &weights};
    nib_weights_desc desc = describe_product(device->target, &weights, x.encoding);
    nib_options options = {.size = sizeof options, .out_type = NIB_F32, .max_m = M};
    product *work = product_create(&desc, &layer, 1);
    product_prepare(work, &options);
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
        refuse_options(args, OPT(WEIGHTS) | OPT(ACTS) | OPT(KERNEL), "--demo");
    nib_device device = device_option(args);
    if (args->values[OPT_DEMO])
        demo(&device);
    else
        test_everything(&device, args);
}
