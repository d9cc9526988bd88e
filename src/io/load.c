/* Brings a described layer into standard form, copying only what the file holds otherwise. */
#include <math.h>
#include <stdlib.h>

#include "layer.h"

typedef struct loaded_layer {
    nib_layer layer; /* first, so that the caller's pointer is this one */
    nib_matrix matrix;
    float tensor_scales[2];
    void *owned[10];
    int owned_count;
} loaded_layer;

/* Zeroed memory that is freed with the layer. */
static void *own(loaded_layer *out, int64_t bytes) {
    return out->owned[out->owned_count++] = calloc((size_t)bytes, 1);
}

/* An expert's share of a tensor, in place if it is aligned to its type. */
static nib_status borrow(loaded_layer *out, const layer *l, const tensor *t, int32_t expert,
                         void **array) {
    size_t bytes = t->bytes / (size_t)l->experts;
    const uint8_t *data = t->data + (size_t)expert * bytes;
    bool gguf_blocks = t->type->block || (t == l->codes && !l->scales && tensor_is(t, DTYPE_U8));
    uintptr_t alignment = gguf_blocks ? 2 : (uintptr_t)ceil_div(t->type->bits, 8);
    if ((uintptr_t)data % alignment == 0) {
        *array = (void *)data;
        return NIB_OK;
    }
    *array = own(out, (int64_t)bytes);
    CHECK_ALLOCATED(*array);
    memcpy(*array, data, bytes);
    return NIB_OK;
}

/* The nibbles of an AWQ word hold rows 0, 2, 4, 6, 1, 3, 5, 7. */
static int64_t awq_position(int64_t row) { return row / 8 * 8 + row % 2 * 4 + row % 8 / 2; }

/* It is several times as fast with a constant `width`. */
static inline void transpose_by(const tensor *t, int width, uint8_t *restrict to) {
    enum { TILE = 16 };
    const uint8_t *from = t->data;
    int64_t rows = t->shape[0], cols = t->shape[1];
    for (int64_t first = 0; first < rows; first += TILE)
        for (int64_t col = 0; col < cols; col++)
            for (int64_t row = first; row < min_i64(first + TILE, rows); row++)
                memcpy(to + (col * rows + row) * width, from + (row * cols + col) * width, width);
}

static void transpose(const tensor *t, uint8_t *to) {
    t->type->bits == 32 ? transpose_by(t, 4, to) : transpose_by(t, 2, to);
}

/* Eight rows of words become eight words, one for each row of the result. */
static void unshuffle_awq(const layer *l, uint8_t *restrict to, int64_t stride) {
    enum { TILE = 128 };
    int64_t words = l->codes->shape[1];
    for (int64_t first = 0; first < l->k; first += TILE)
        for (int64_t word = 0; word < words; word++)
            for (int64_t k = first; k < min_i64(first + TILE, l->k); k += 8) {
                uint32_t stored[8] = {0};
                for (int i = 0; i < min_i64(8, l->k - k); i++)
                    memcpy(&stored[i], l->codes->data + 4 * ((k + i) * words + word), 4);
                for (int row = 0; row < min_i64(8, l->n - 8 * word); row++) {
                    uint32_t codes = 0;
                    for (int i = 0; i < 8; i++)
                        codes |= (stored[i] >> 4 * awq_position(row) & 15) << 4 * i;
                    memcpy(to + (8 * word + row) * stride + k / 2, &codes, 4);
                }
            }
}

/* Ten 3-bit codes fill a word from its low end, and words lie `word_stride` bytes apart. */
static unsigned code_by_tens(const uint8_t *stream, int64_t word_stride, int64_t index) {
    return code_at(stream + index / 10 * word_stride, 4, 3, index % 10);
}

/* From CODES_IN_BYTES or CODES_BY_TENS. */
static nib_status close_up_codes(const layer *l, uint8_t *to, int64_t stride) {
    int bits = integer_bits(l->encoding.format);
    for (int64_t n = 0; n < l->n; n++) {
        const uint8_t *row = l->codes->data + n * ((int64_t)l->codes->bytes / l->n);
        for (int64_t k = 0; k < l->k; k++) {
            unsigned code = l->code_order == CODES_BY_TENS
                                ? code_by_tens(row, 4, k)
                                : (unsigned)((int8_t)row[k] + (1 << bits) / 2);
            if (code >> bits)
                return TENSOR_ERROR(l->codes, "it holds %d, but the config says %d bits",
                                    (int8_t)row[k], bits);
            code_put(to + n * stride, 4, bits, k, code);
        }
    }
    return NIB_OK;
}

/* Sorts the columns by group, keeping their order within each. */
static nib_status sort_columns(loaded_layer *out, const layer *l) {
    nib_matrix *matrix = &out->matrix;
    int32_t *order = own(out, l->k * 4), *filled = own(out, l->grid.cols * 4);
    uint8_t *row = own(out, matrix->data_stride);
    CHECK_ALLOCATED(order && filled && row);
    for (int32_t k = 0; k < l->k; k++) {
        int64_t group = tensor_integer(l->group_index, k);
        order[group * l->grid.width + filled[group]++] = k;
    }
    int bits = integer_bits(l->encoding.format);
    for (int64_t n = 0; n < l->n; n++) {
        uint8_t *stored = (uint8_t *)matrix->data + n * matrix->data_stride;
        memset(row, 0, (size_t)matrix->data_stride);
        for (int64_t k = 0; k < l->k; k++)
            code_put(row, 4, bits, k, code_at(stored, 4, bits, order[k]));
        memcpy(stored, row, (size_t)matrix->data_stride);
    }
    matrix->column_order = order;
    return NIB_OK;
}

static nib_status load_gguf_fp4(loaded_layer *out, const layer *l, int32_t expert) {
    nib_matrix *matrix = &out->matrix;
    matrix->data_stride = l->k / 2;
    matrix->scale_stride = l->k / (l->encoding.format == NIB_MXFP4 ? 32 : 16);
    matrix->data = own(out, l->n * matrix->data_stride);
    matrix->scales = own(out, l->n * matrix->scale_stride);
    CHECK_ALLOCATED(matrix->data && matrix->scales);
    gguf_split_fp4(l, l->codes->data + l->codes->bytes / l->experts * expert, matrix->data,
                   matrix->scales);
    return NIB_OK;
}

static nib_status load_codes(loaded_layer *out, const layer *l, int32_t expert) {
    if (l->code_order == CODES_GGUF_FP4)
        return load_gguf_fp4(out, l, expert);
    nib_matrix *matrix = &out->matrix;
    bool flip_signs = l->offset_binary && l->encoding.format == NIB_INT8;
    bool spaced = l->code_order == CODES_IN_BYTES || l->code_order == CODES_BY_TENS;
    matrix->data_stride = l->code_order == CODES_AWQ ? 4 * ceil_div(l->k, 8)
                          : spaced ? ceil_div(l->k * integer_bits(l->encoding.format), 8)
                                   : (int64_t)l->codes->bytes / l->experts / l->n;
    if (l->code_order == CODES_BY_ROW && !flip_signs && !l->group_index)
        return borrow(out, l, l->codes, expert, &matrix->data);

    int64_t bytes = l->n * matrix->data_stride;
    uint8_t *codes = matrix->data = own(out, bytes);
    CHECK_ALLOCATED(codes);
    if (l->code_order == CODES_TRANSPOSED)
        transpose(l->codes, codes);
    else if (l->code_order == CODES_AWQ)
        unshuffle_awq(l, codes, matrix->data_stride);
    else if (spaced)
        NIB_TRY(close_up_codes(l, codes, matrix->data_stride));
    else
        memcpy(codes, l->codes->data, (size_t)bytes);
    for (int64_t i = 0; flip_signs && i < bytes; i++)
        codes[i] ^= 0x80;
    return l->group_index ? sort_columns(out, l) : NIB_OK;
}

/* Where the scale of weight [n, k] lies in its tensor. */
static int64_t grid_index(const scale_grid *grid, int64_t n, int64_t k) {
    int64_t row = n / grid->height, col = k / grid->width;
    return grid->transposed ? col * grid->rows + row : row * grid->cols + col;
}

static float scale_at(const layer *l, const tensor *t, int64_t index) {
    float stored = tensor_float(t, index);
    return t == l->scales && l->grid.divides ? 1 / stored : stored;
}

static nib_status load_row_scales(loaded_layer *out, const layer *l, const tensor *t,
                                  int64_t height) {
    float *scales = out->matrix.row_scales = own(out, l->n * 4);
    CHECK_ALLOCATED(scales);
    for (int64_t n = 0; n < l->n; n++)
        scales[n] = scale_at(l, t, n / height);
    return NIB_OK;
}

static nib_status load_group_scales(loaded_layer *out, const layer *l) {
    nib_matrix *matrix = &out->matrix;
    int64_t height = max_i64(l->encoding.group_rows, 1), width = l->encoding.group;
    int64_t rows = ceil_div(l->n, height), cols = ceil_div(l->k, width);
    int64_t size = l->encoding.scale_type == NIB_F32 ? 4 : 2;
    bool widens = l->scales->type->bits != 8 * size || l->grid.divides;
    matrix->scale_stride = cols * size;
    if (!l->grid.transposed && !widens && l->grid.height == height && l->grid.width == width)
        return borrow(out, l, l->scales, 0, &matrix->scales);

    uint8_t *to = matrix->scales = own(out, rows * cols * size);
    CHECK_ALLOCATED(to);
    for (int64_t i = 0; i < rows * cols; i++) {
        int64_t from = grid_index(&l->grid, i / cols * height, i % cols * width);
        if (widens)
            ((float *)matrix->scales)[i] = scale_at(l, l->scales, from);
        else
            memcpy(to + i * size, l->scales->data + from * size, (size_t)size);
    }
    return NIB_OK;
}

static float scale_of_expert(const tensor *t, int32_t expert) {
    return tensor_float(t, t->count > 1 ? expert : 0);
}

static nib_status load_tensor_scale(loaded_layer *out, const tensor *t, int32_t expert,
                                    bool divides) {
    float stored = scale_of_expert(t, expert);
    out->tensor_scales[0] = divides ? 1 / stored : stored;
    out->matrix.tensor_scales = out->tensor_scales;
    if (!isfinite(stored) || !isfinite(out->tensor_scales[0]))
        return TENSOR_ERROR(t, "%g cannot be a tensor's scale", stored);
    return NIB_OK;
}

static nib_status load_scales(loaded_layer *out, const layer *l, int32_t expert) {
    if (l->encoding.group)
        return load_group_scales(out, l);
    if (l->grid.rows > 1)
        return load_row_scales(out, l, l->scales, l->grid.height);
    if (l->grid.rows == 1)
        return load_tensor_scale(out, l->scales, expert, l->grid.divides);
    out->matrix.scale_stride = l->scales->shape[l->scales->rank - 1];
    return borrow(out, l, l->scales, expert, &out->matrix.scales);
}

/* The zero point of weight [n, k], counted from the middle of the codes' range. */
static int signed_zero_at(const layer *l, int bits, int64_t n, int64_t k) {
    const uint8_t *zeros = l->zeros->data;
    if (l->zero_order == ZEROS_SIGNED)
        return (int)tensor_integer(l->zeros, grid_index(&l->grid, n, k));
    int64_t group = k / l->grid.width, row_bytes = 4 * l->zeros->shape[1];
    unsigned code;
    if (l->zero_order == ZEROS_LESS_ONE)
        code = gptq_zero_point(zeros + group * row_bytes, bits, n);
    else if (l->zero_order != ZEROS_PACKED_BY_COLUMN)
        code = code_at(zeros + group * row_bytes, 4, bits,
                       l->zero_order == ZEROS_AWQ ? awq_position(n) : n);
    else if (l->code_order == CODES_BY_TENS)
        code = code_by_tens(zeros + 4 * group, row_bytes, n);
    else
        code = code_at(zeros + 4 * group, row_bytes, bits, n);
    return (int)code - (1 << bits) / 2;
}

static nib_status load_zeros(loaded_layer *out, const layer *l) {
    int bits = integer_bits(l->encoding.format), middle = bits == 8 ? 0 : (1 << bits) / 2;
    int64_t width = l->encoding.group ? l->encoding.group : l->k, cols = ceil_div(l->k, width);
    int16_t *zeros = NULL;
    if (l->encoding.flags & NIB_HAS_ZERO_POINTS) {
        NIB_TRY(l->zero_order == ZEROS_LESS_ONE ? gptq_check_zero_points(l) : NIB_OK);
        zeros = out->matrix.zero_points = own(out, l->n * cols * 2);
        out->matrix.zero_stride = cols * 2;
        CHECK_ALLOCATED(zeros);
    }
    for (int64_t i = 0; i < l->n * cols; i++) {
        int zero = signed_zero_at(l, bits, i / cols, i % cols * width);
        if (zeros)
            zeros[i] = (int16_t)(zero + middle);
        else if (zero != 0)
            return TENSOR_ERROR(l->zeros,
                                "the config says sym, but a zero point is off centre by %d: check "
                                "its sym and checkpoint_format",
                                zero);
    }
    return NIB_OK;
}

/* An expert that calibration never reached has a scale of zero or infinity, which means none. */
static void load_input_scale(nib_layer *out, const layer *l, int32_t expert) {
    float stored = scale_of_expert(l->input_scale, expert),
          scale = l->scales_divide ? 1 / stored : stored;
    if (!(scale > 0) || !isfinite(scale))
        return;
    out->input_scale = scale;
    out->input_format = l->input_format;
}

static nib_status keep_column_order(loaded_layer *out) {
    int32_t *order = own(out, out->matrix.cols * 4);
    CHECK_ALLOCATED(order);
    for (int32_t k = 0; k < out->matrix.cols; k++)
        order[k] = k;
    out->matrix.column_order = order;
    return NIB_OK;
}

static nib_status load_parts(loaded_layer *out, const layer *l, int32_t expert) {
    NIB_TRY(model_check_mapped(l->model, l->codes));
    for (int i = 0; i < l->part_count; i++)
        if (l->parts[i]->file != l->codes->file)
            NIB_TRY(model_check_mapped(l->model, l->parts[i]));
    NIB_TRY(load_codes(out, l, expert));
    if (l->encoding.flags & NIB_HAS_COLUMN_ORDER && !l->group_index)
        NIB_TRY(keep_column_order(out));
    if (l->scales)
        NIB_TRY(load_scales(out, l, expert));
    if (l->tensor_scale)
        NIB_TRY(load_tensor_scale(out, l->tensor_scale, expert, l->scales_divide));
    if (l->row_scales)
        NIB_TRY(load_row_scales(out, l, l->row_scales, 1));
    if (l->zeros)
        NIB_TRY(load_zeros(out, l));
    if (l->input_scale && l->input_format)
        load_input_scale(&out->layer, l, expert);
    if (!l->bias)
        return NIB_OK;
    void *bias;
    NIB_TRY(borrow(out, l, l->bias, expert, &bias));
    out->layer.bias = bias;
    out->layer.bias_type = l->bias->type->format;
    return NIB_OK;
}

/* The rows of `top`, then those of `bottom`. NULL if there is no `top`, or no memory. */
static void *stack(loaded_layer *out, const void *top, const void *bottom, int64_t rows,
                   int64_t stride, bool *failed) {
    size_t bytes = (size_t)(rows * stride);
    uint8_t *both = top ? own(out, 2 * rows * stride) : NULL;
    *failed |= top && !both;
    if (both) {
        memcpy(both, top, bytes);
        memcpy(both + bytes, bottom, bytes);
    }
    return both;
}

/* The halves are stored alike, so they have the same strides, and all but the same arrays. */
static nib_status join(loaded_layer *out, const nib_layer *gate, const nib_layer *up) {
    const nib_matrix *a = gate->weights, *b = up->weights;
    nib_matrix *both = &out->matrix;
    int64_t rows = a->rows, scale_rows = rows / max_i64(a->encoding.group_rows, 1);
    bool failed = false;
    *both = *a;
    both->rows = 2 * rows;
    both->data = stack(out, a->data, b->data, rows, a->data_stride, &failed);
    both->scales = stack(out, a->scales, b->scales, scale_rows, a->scale_stride, &failed);
    both->zero_points = stack(out, a->zero_points, b->zero_points, rows, a->zero_stride, &failed);
    if (a->row_scales || b->row_scales) {
        both->row_scales = own(out, 2 * rows * 4);
        failed |= !both->row_scales;
        for (int64_t n = 0; !failed && n < 2 * rows; n++) {
            const float *scales = n < rows ? a->row_scales : b->row_scales;
            both->row_scales[n] = scales ? scales[n % rows] : 1;
        }
    }
    both->column_order = stack(out, a->column_order, b->column_order, a->cols, 4, &failed);
    if (a->tensor_scales || b->tensor_scales) {
        out->tensor_scales[0] = a->tensor_scales ? a->tensor_scales[0] : 1;
        out->tensor_scales[1] = b->tensor_scales ? b->tensor_scales[0] : 1;
        both->tensor_scales = out->tensor_scales;
        both->slices = 2;
    }
    /* The larger static scale clips neither half's input. */
    out->layer = up->input_scale > gate->input_scale ? *up : *gate;
    out->layer.weights = both;
    out->layer.bias =
        stack(out, gate->bias, up->bias, rows, gate->bias_type == NIB_F32 ? 4 : 2, &failed);
    return failed ? OUT_OF_MEMORY() : NIB_OK;
}

/* A member takes its group's encoding, which may have a column order or shorter blocks. */
static nib_status load_member(const layer *group, const layer *member, int32_t expert,
                              nib_layer **loaded) {
    layer adopted = *member;
    adopted.encoding = group->encoding;
    return layer_load(&adopted, expert, loaded);
}

static nib_status load_joined(loaded_layer *out, const layer *l, int32_t expert) {
    nib_layer *top = NULL, *bottom = NULL;
    nib_status status = load_member(l, &l->gate_and_up[0], expert, &top);
    if (status == NIB_OK)
        status = load_member(l, &l->gate_and_up[1], expert, &bottom);
    if (status == NIB_OK)
        status = join(out, top, bottom);
    nib_layer_free(top);
    nib_layer_free(bottom);
    return status;
}

nib_status layer_load(const layer *l, int32_t expert, nib_layer **loaded) {
    if (l->members)
        return load_member(l, l->members[expert], 0, loaded);
    loaded_layer *out = calloc(1, sizeof *out);
    CHECK_ALLOCATED(out);
    out->layer = (nib_layer){.size = sizeof(nib_layer), .weights = &out->matrix};
    /* An older caller may copy the matrix, so its size stays the first release's. */
    out->matrix = (nib_matrix){.size = offsetof(nib_matrix, slice_rows) + sizeof(int64_t *),
                               .encoding = l->encoding,
                               .rows = l->n,
                               .cols = l->k};
    nib_status status = l->gate_and_up ? load_joined(out, l, expert) : load_parts(out, l, expert);
    if (status == NIB_OK)
        *loaded = &out->layer;
    else
        nib_layer_free(&out->layer);
    return status;
}

void nib_layer_free(nib_layer *loaded) {
    loaded_layer *out = (loaded_layer *)loaded;
    for (int i = 0; out && i < out->owned_count; i++)
        free(out->owned[i]);
    free(out);
}
