/* nibble dequantize and nibble matmul: the commands that work on one layer. */
#include <time.h>

#include "product.h"

static nib_layer_info find_layer(const nib_model *model, const arguments *args, int64_t *index) {
    check(nib_layer_find(model, args->values[OPT_LAYER], index));
    nib_layer_info info = layer_at(model, *index);
    if (info.unsupported)
        die(EXIT_BAD_INPUT, "%s: layer %s: %s", args->operands[0], info.name, info.unsupported);
    return info;
}

void dequantize_command(const arguments *args) {
    int32_t expert = number_option(args, OPT_EXPERT, 0, -1);
    nib_model *model = open_model(args->operands[0]);
    int64_t index;
    nib_layer_info info = find_layer(model, args, &index);
    int32_t count = expert < 0 ? info.experts : 1;
    int64_t expert_bytes = info.n * info.k * (int64_t)sizeof(float);
    stored_tensor w = {"w", "F32", 3, {count, info.n, info.k}, count * expert_bytes, 0};
    if (count == 1)
        w = (stored_tensor){"w", "F32", 2, {info.n, info.k}, expert_bytes, 0};

    output_protect(args->values[OPT_OUTPUT], model);
    int file = safetensors_create(output_begin_file(args->values[OPT_OUTPUT]), &w, 1);
    float *values = allocate((size_t)expert_bytes, 1);
    for (int32_t i = 0; i < count; i++) {
        progress(i, count, info.name);
        nib_layer *layer;
        check(nib_layer_load(model, index, expert < 0 ? i : expert, &layer));
        check(nib_dequantize(layer->weights, values));
        output_write(file, w.offset + i * expert_bytes, values, (size_t)expert_bytes);
        nib_layer_free(layer);
    }
    output_close(file);
    output_commit();
    free(values);
    nib_model_close(model);
}

/* X is [..., K]. Its leading dimensions are the rows, and Y keeps them. */
static nib_tensor read_input(const nib_model *file, const char *path, const nib_layer_info *layer,
                             int64_t *rows) {
    if (nib_tensor_count(file) != 1)
        die(EXIT_BAD_INPUT, "%s: it holds %" PRId64 " tensors, but the input must hold one", path,
            nib_tensor_count(file));
    nib_tensor x = tensor_at(file, 0);
    if (x.format == NIB_FORMAT_NONE)
        die(EXIT_BAD_INPUT, "%s: tensor %s: its type is %s, not BF16, F16 or F32", path, x.name,
            x.dtype);
    int64_t cols = x.rank ? x.shape[x.rank - 1] : 0;
    if (cols != layer->k)
        die(EXIT_BAD_INPUT,
            "%s: tensor %s: its last dimension is %" PRId64 ", but layer %s has K = %" PRId64, path,
            x.name, cols, layer->name, layer->k);
    *rows = 1;
    for (int32_t i = 0; i < x.rank - 1; i++)
        *rows *= x.shape[i];
    return x;
}

/* An operation quantises its own input, but takes 16-bit activations only in their own type. */
static nib_matrix convert_input(arena *host, const nib_tensor *tensor, int64_t rows,
                                const nib_layer *layer, nib_encoding acts) {
    nib_matrix x = float_matrix(tensor->format, rows, layer->weights->cols,
                                upload(host, tensor->data, tensor->bytes));
    if (layer->input_format == acts.format && !acts.group)
        x.tensor_scales = &layer->input_scale;
    if (acts.format == tensor->format || (acts.format != NIB_BF16 && acts.format != NIB_F16))
        return x;
    nib_matrix narrow = {.encoding = acts, .rows = x.rows, .cols = x.cols};
    allocate_matrix(host, &narrow);
    quantize_on_host(&x, &narrow);
    return narrow;
}

static double now_microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static void write_result(const char *path, const nib_tensor *x, const product *work,
                         const void *y) {
    stored_tensor stored = {.name = "y",
                            .dtype = float_dtype(work->out_type),
                            .rank = x->rank,
                            .bytes = work->run.m * work->n * float_bytes(work->out_type)};
    memcpy(stored.shape, x->shape, sizeof stored.shape);
    stored.shape[x->rank - 1] = work->n;
    int file = safetensors_create(path, &stored, 1);
    output_write(file, stored.offset, y, (size_t)stored.bytes);
    output_close(file);
}

void matmul_command(const arguments *args) {
    const char *input_path = args->values[OPT_INPUT], *output_path = args->values[OPT_OUTPUT];
    nib_options options = plan_options(args);
    nib_encoding acts = acts_option(args, NIB_FORMAT_NONE);
    int32_t expert = number_option(args, OPT_EXPERT, 0, 0);
    nib_device device = device_option(args);

    nib_model *model = open_model(args->operands[0]), *input = open_model(input_path);
    int64_t index, m;
    nib_layer_info info = find_layer(model, args, &index);
    if (info.experts > 1 && !args->values[OPT_EXPERT])
        die(EXIT_BAD_INPUT, "layer %s has %d experts: choose one with --expert", info.name,
            info.experts);
    nib_tensor tensor = read_input(input, input_path, &info, &m);
    if (!acts.format && tensor.format == NIB_F32) {
        acts.format = info.encoding.format == NIB_F16 ? NIB_F16 : NIB_BF16;
        note("rounding the F32 input to %s; --acts chooses another format",
             nib_format_name(acts.format));
    }
    acts.format = acts.format ? acts.format : tensor.format;
    if (!options.out_type)
        options.out_type = acts.format == NIB_F16 ? NIB_F16 : NIB_BF16;
    options.max_m = m ? m : 1;
    output_protect(output_path, model);
    output_protect(output_path, input);
    const char *staged = output_begin_file(output_path);

    progress(0, 2, "packing and preparing");
    nib_layer *layer;
    check(nib_layer_load(model, index, expert, &layer));
    nib_weights_desc desc = describe_product(device.target, layer->weights, acts);
    product *work = product_create(&desc, layer, 1);
    check(product_prepare(work, &options));
    arena host = {.target = NIB_CPU};
    nib_matrix x = convert_input(&host, &tensor, m, layer, acts);
    nib_plan plan = product_bind(work, &x);

    progress(1, 2, "multiplying");
    double start = now_microseconds();
    void *y = product_run(work);
    /* On a GPU the first run's wall time is mostly launch and copy. */
    double time =
        device.target != NIB_CPU && m ? product_time(work, 4) : now_microseconds() - start;
    write_result(staged, &tensor, work, y);
    print_line("%s: %s x %s, M=%" PRId64 " N=%" PRId64 " K=%" PRId64 ", %s, kernel %s, %.1f us",
               info.name, encoding_label(&info.encoding).text, encoding_label(&acts).text, m,
               info.n, info.k, device.name, plan_label(&plan).text, time);
    output_commit();

    free(y);
    arena_free(&host);
    product_destroy(work);
    nib_layer_free(layer);
    nib_model_close(input);
    nib_model_close(model);
}
