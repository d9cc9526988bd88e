/* Works out which weights share a scale, from the shape of the scales and what the config states.
 */
#include <stdlib.h>

#include "layer.h"

/* The size of each of `count` groups over `extent`; 0 if none fits. */
static int64_t infer_group(int64_t extent, int64_t count, bool ragged) {
    if (count == extent)
        return 1;
    if (count == 1)
        return round_up(extent, 128);
    int64_t exact = extent % count == 0 ? extent / count : 0;
    for (int64_t size = 16; size < extent && (ragged || !exact); size *= 2)
        if (ceil_div(extent, size) == count)
            return size;
    return exact;
}

static nib_status fit_group(const layer *l, const char *axis, int64_t extent, int64_t count,
                            int64_t stated, bool ragged, int64_t *size) {
    *size = stated > 0 ? stated : stated < 0 ? extent : infer_group(extent, count, ragged);
    if (*size && ceil_div(extent, *size) == count)
        return NIB_OK;
    if (!stated)
        return TENSOR_ERROR(l->scales,
                            "its shape has %" PRId64 " scales along %s = %" PRId64
                            ", which no group size gives",
                            count, axis, extent);
    return TENSOR_ERROR(l->scales,
                        "its shape has %" PRId64 " scales along %s = %" PRId64
                        ", but the config's group size of %" PRId64 " needs %" PRId64,
                        count, axis, extent, stated, ceil_div(extent, *size));
}

/* Every group but the last must be full, so that sorting columns by group gives the standard form.
 */
static nib_status check_group_index(layer *l) {
    const tensor *index = l->group_index;
    NIB_TRY(tensor_expect_type(index, DTYPE_I32 | DTYPE_I64));
    NIB_TRY(tensor_expect_shape(index, 1, &l->k));
    bool in_order = true, unset = true;
    for (int64_t k = 0; k < l->k; k++) {
        in_order &= tensor_integer(index, k) == k / l->grid.width;
        unset &= tensor_integer(index, k) == -1;
    }
    if (in_order || unset) {
        l->group_index = NULL;
        return NIB_OK;
    }

    int64_t *filled = calloc((size_t)l->grid.cols, sizeof *filled);
    if (!filled)
        return OUT_OF_MEMORY();
    nib_status status = NIB_OK;
    for (int64_t k = 0; k < l->k && status == NIB_OK; k++) {
        int64_t group = tensor_integer(index, k);
        if (group < 0 || group >= l->grid.cols)
            status = TENSOR_ERROR(
                index, "column %" PRId64 " is in group %" PRId64 ", but there are %" PRId64, k,
                group, l->grid.cols);
        else if (++filled[group] > min_i64(l->grid.width, l->k - group * l->grid.width))
            status = UNSUPPORTED("%s makes groups of unequal size", index->name);
    }
    free(filled);
    l->encoding.flags |= NIB_HAS_COLUMN_ORDER;
    return status;
}

int32_t kernel_group(int64_t stored) {
    for (int32_t size = 128; size >= 32; size /= 2)
        if (stored % size == 0)
            return size;
    return 0;
}

nib_status layer_set_grid(const nib_model *model, layer *l, int64_t rows, int64_t cols,
                          bool ragged) {
    const model_config *config = &model->config;
    scale_grid *grid = &l->grid;
    bool blocks = l->encoding.format == NIB_FP8;
    if (rows < 1 || cols < 1 || rows > l->n || cols > l->k ||
        (!blocks && rows != l->n && rows * cols != 1))
        return TENSOR_ERROR(l->scales,
                            "its shape of %" PRId64 " x %" PRId64
                            " scales does not fit a layer of %" PRId64 " x %" PRId64,
                            rows, cols, l->n, l->k);
    grid->rows = rows;
    grid->cols = cols;
    NIB_TRY(fit_group(l, "N", l->n, rows, blocks ? config->group_rows : 0, true, &grid->height));
    NIB_TRY(fit_group(l, "K", l->k, cols, config->group, ragged, &grid->width));
    /* Channel scales of the wrong length must not pass for blocks. */
    if (rows > 1 && grid->height > 1 && !config->group_rows && !kernel_group(grid->height))
        return tensor_expect_shape(l->scales, 2, (const int64_t[]){l->n, cols});
    if (l->group_index)
        NIB_TRY(check_group_index(l));
    else if (config->act_order && cols > 1)
        return TENSOR_ERROR(l->codes, "the config says that its columns are in activation order, "
                                      "but its g_idx tensor is missing");
    if (cols == 1)
        return NIB_OK;

    l->encoding.group = kernel_group(grid->width);
    if (!l->encoding.group)
        return UNSUPPORTED("its group size %" PRId64 " is not a multiple of 32", grid->width);
    l->encoding.group_rows = blocks ? kernel_group(grid->height) : 0;
    l->encoding.scale_type = tensor_is(l->scales, DTYPES_FLOAT) ? l->scales->type->format : NIB_F32;
    return NIB_OK;
}
