/* nibble bench */
#include <math.h>

#include "product.h"

enum {
    ROTATION_BYTES = 256 << 20, /* several times any GPU's L2 */
    CHECKED_SAMPLES = 32,
};

static void parse_sizes(bench *self) {
    const char *given = self->args->values[OPT_M];
    const char *usual = self->args->values[OPT_TUNE]
                            ? "1,4,8,16,32,64,128,256,512,1024,2048,4096,8192"
                        : self->device.target ? "1,16,128,2048"
                                              : "1,16";
    char *list = text("%s", given ? given : usual);
    for (char *rest = list, *item; (item = strsep(&rest, ","));) {
        if (self->size_count == MAX_SIZES)
            die(EXIT_BAD_USAGE, "-m takes at most %d values", MAX_SIZES);
        int64_t m = self->sizes[self->size_count++] = parse_number(OPT_M, item, 1, INT32_MAX);
        self->options.max_m = m > self->options.max_m ? m : self->options.max_m;
    }
    free(list);
}

enum { COPY_BYTES = 64 << 20 };

static nib_status copy_call(void *buffer, int32_t call, void *stream) {
    (void)call, (void)stream;
    return nib_copy(NIB_CPU, (char *)buffer + COPY_BYTES, buffer, COPY_BYTES);
}

/* A CPU states no nominal rates, so its roofline is a measured copy. */
static double measure_host_bandwidth(void) {
    void *buffer = memset(allocate(2, COPY_BYTES), 1, 2 * (size_t)COPY_BYTES);
    double microseconds;
    check(nib_time(NIB_CPU, copy_call, buffer, 1, &microseconds));
    free(buffer);
    return 2e6 * COPY_BYTES / microseconds;
}

double matrix_bytes(const nib_matrix *matrix) {
    size_t data, scales;
    check(nib_matrix_bytes(matrix, &data, &scales));
    return (double)(data + scales) + (double)(matrix->rows * matrix->zero_stride);
}

void bench_report(const bench *self, const timing *t) {
    const nib_plan *plan = &t->plan;
    double peak = self->device.flops * (strchr(plan->route, '4')   ? 4
                                        : strchr(plan->route, '8') ? 2
                                                                   : 1);
    double roofline_us =
        1e6 * fmax(t->bytes / self->device.bytes_per_second, peak > 0 ? t->flops / peak : 0);
    double gb_per_second = t->bytes / t->us / 1e3, tflops = t->flops / t->us / 1e6;
    if (self->rows) {
        json_array_append_new(
            self->rows,
            json_pack(
                "{s:s*, s:s, s:s, s:I, s:I, s:I, s:s, s:s, s:b, s:b, s:f, s:f, s:f, s:f, s:I}",
                "layer", t->name, "weights", nib_format_name(t->weights.format), "acts",
                nib_format_name(t->acts.format), "m", (json_int_t)t->m, "n", (json_int_t)t->n, "k",
                (json_int_t)t->k, "kernel", nib_kernel_name(plan->kernel), "route", plan->route,
                "fell_back", plan->fell_back, "tuned", plan->tuned, "us", t->us, "roofline_us",
                roofline_us, "gb_per_second", gb_per_second, "tflops", tflops, "rotated_bytes",
                (json_int_t)t->rotated_bytes));
        return;
    }
    print_line("%-14s %-8s %6" PRId64 " %6" PRId64 " %6" PRId64
               "  %-34s %10.1f %7.1f %8.3f %7.1f%%  %s",
               encoding_label(&t->weights).text, encoding_label(&t->acts).text, t->m, t->n, t->k,
               plan_label(plan).text, t->us, gb_per_second, tflops, 100 * roofline_us / t->us,
               t->name ? t->name : "");
}

int32_t bench_copies(nib_target target, double bytes, int32_t most) {
    double copies = target == NIB_CPU ? 1 : ceil(ROTATION_BYTES / bytes);
    if (copies <= most)
        return (int32_t)copies;
    note("a layer this small rotates over only %s, which L2 may hold",
         bytes_label((int64_t)(most * bytes)).text);
    return most;
}

static void time_size(const bench *self, const char *name, const nib_layer *layer,
                      nib_encoding acts, product *work, int64_t m) {
    const nib_matrix *weights = layer->weights;
    int64_t n = weights->rows, k = weights->cols;
    arena host = {.target = NIB_CPU};
    nib_matrix x = random_matrix(&host, acts, m, k);
    nib_plan plan = product_bind(work, &x);
    void *y = product_run(work);
    verdict result = reference_check(layer, &x, &plan, y, work->out_type, CHECKED_SAMPLES);
    if (!result.passed)
        die(EXIT_BAD_INPUT,
            "%s, M = %" PRId64 ": Y[%" PRId64 ", %" PRId64 "] is off by %.2e of sum |x*w|",
            plan_label(&plan).text, m, result.row, result.col, result.error);

    timing measured = {
        .name = name,
        .weights = weights->encoding,
        .acts = acts,
        .m = m,
        .n = n,
        .k = k,
        .plan = plan,
        .us = product_time(work, self->device.target == NIB_CPU ? 1 : TIMED_CALLS),
        .bytes = matrix_bytes(weights) + matrix_bytes(&x) +
                 (double)(m * n * float_bytes(work->out_type)),
        .flops = 2.0 * (double)m * (double)n * (double)k,
        .rotated_bytes = work->copies * matrix_bytes(weights),
    };
    free(y);
    arena_free(&host);
    bench_report(self, &measured);
}

nib_encoding bench_acts(const bench *self, nib_format weights) {
    return acts_option(self->args, weights == NIB_F16 ? NIB_F16 : NIB_BF16);
}

static void time_layer(const bench *self, const char *name, const nib_layer *layer) {
    nib_encoding acts = bench_acts(self, layer->weights->encoding.format);
    nib_weights_desc desc = describe_product(self->device.target, layer->weights, acts);
    int32_t copies = bench_copies(desc.target, matrix_bytes(layer->weights), MAX_COPIES);
    nib_options options = self->options;
    if (!options.out_type)
        options.out_type = acts.format == NIB_F16 ? NIB_F16 : NIB_BF16;

    bench_tune(self, &desc, layer->weights, options, 1);
    progress(0, self->size_count, "packing and preparing");
    product *work = product_create(&desc, layer, copies);
    check(product_prepare(work, &options));
    for (int i = 0; i < self->size_count; i++) {
        progress(i, self->size_count, name ? name : "timing");
        time_size(self, name, layer, acts, work, self->sizes[i]);
    }
    product_destroy(work);
}

void bench_heading(const bench *self) {
    if (self->rows)
        return;
    const nib_device *device = &self->device;
    if (device->target == NIB_CPU)
        printf("CPU, warm caches. Roofline: one thread's memory copy, %.1f GB/s.\n",
               device->bytes_per_second / 1e9);
    else
        printf(
            "%s\nWeights rotated past L2. Roofline: nominal %.0f GB/s and %.0f 16-bit TFLOP/s.\n",
            machine_label(device).text, device->bytes_per_second / 1e9, device->flops / 1e12);
    printf("%-14s %-8s %6s %6s %6s  %-34s %10s %7s %8s %8s\n", "weights", "acts", "M", "N", "K",
           "kernel", "us", "GB/s", "TFLOP/s", "roofline");
}

static void time_shape(const bench *self) {
    refuse_options(self->args, OPT(LAYER), "a shape: give a MODEL");
    if (self->args->values[OPT_EXPERTS]) {
        bench_moe(self);
        return;
    }
    refuse_options(self->args, OPT(TOP_K), "a dense layer: give --experts");
    nib_matrix weights = {.encoding = weights_option(self->args, NIB_MXFP4),
                          .rows = number_option(self->args, OPT_N, 1, 4096),
                          .cols = number_option(self->args, OPT_K, 1, 4096)};
    nib_weights_desc desc =
        describe_product(self->device.target, &weights, bench_acts(self, weights.encoding.format));
    size_t bytes;
    check(nib_packed_size(&desc, &bytes));
    bench_heading(self);
    arena host = {.target = NIB_CPU};
    weights = random_matrix(&host, weights.encoding, weights.rows, weights.cols);
    time_layer(self, NULL, &(nib_layer){.weights = &weights});
    arena_free(&host);
}

/* The first layer of each format and shape stands for the rest. */
static void time_model(const bench *self) {
    const arguments *args = self->args;
    refuse_options(args,
                   OPT(WEIGHTS) | OPT(N) | OPT(K) | OPT(WEIGHT_GROUP) | OPT(GROUP_ROWS) |
                       OPT(SCALE_TYPE) | OPT(ZERO_POINTS) | OPT(ACT_ORDER) | OPT(EXPERTS) |
                       OPT(TOP_K),
                   "a MODEL");
    nib_model *model = open_model(args->operands[0]);
    int64_t first = 0, timed = 0;
    if (args->values[OPT_LAYER])
        check(nib_layer_find(model, args->values[OPT_LAYER], &first));
    json_t *seen = json_object();
    for (int64_t i = first; i < (args->values[OPT_LAYER] ? first + 1 : nib_layer_count(model));
         i++) {
        nib_layer_info info = layer_at(model, i);
        char *kind = text("%s %" PRId64 " %" PRId64 " %d", encoding_label(&info.encoding).text,
                          info.n, info.k, !info.unsupported);
        bool repeated = json_object_get(seen, kind) != NULL;
        json_object_set_new(seen, kind, json_true());
        free(kind);
        if (repeated)
            continue;
        nib_format weights = info.encoding.format;
        if (info.unsupported ||
            nib_supports(self->device.target, weights, bench_acts(self, weights).format,
                         NIB_DENSE) != NIB_OK) {
            note("skipping %s: %s", info.name,
                 info.unsupported ? info.unsupported : nib_last_error());
            continue;
        }
        if (timed++ == 0)
            bench_heading(self);
        nib_layer *layer;
        check(nib_layer_load(model, i, 0, &layer));
        time_layer(self, info.name, layer);
        nib_layer_free(layer);
    }
    json_decref(seen);
    nib_model_close(model);
    if (!timed)
        die(EXIT_BAD_INPUT, "%s has no layer that can be timed", args->operands[0]);
}

void bench_command(const arguments *args) {
    bench self = {.args = args, .options = plan_options(args), .device = device_option(args)};
    if (args->values[OPT_TUNE]) {
        refuse_options(args, CONSTRAINTS, "--tune");
        if (self.device.target == NIB_CPU)
            die(EXIT_BAD_INPUT, "--tune needs a GPU: the CPU has only one plan");
    }
    parse_sizes(&self);
    self.rows = args->values[OPT_JSON] ? json_array() : NULL;
    if (self.device.target == NIB_CPU)
        self.device.bytes_per_second = measure_host_bandwidth();
    if (args->operands[0])
        time_model(&self);
    else
        time_shape(&self);
    progress_clear();
    if (self.rows)
        print_json(json_pack("{s:s, s:s, s:s, s:f, s:f, s:o}", "device", self.device.name, "target",
                             nib_target_name(self.device.target), "version", nib_version(),
                             "bytes_per_second", self.device.bytes_per_second, "flops",
                             self.device.flops, "rows", self.rows));
}
