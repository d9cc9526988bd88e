#include "api/overlap.h"

/* ---- Listing ---- */

static footprint *add_array(memory_use *use, access_kind access, const char *owner,
                            const char *field, const void *data, int64_t bytes) {
    used_array *array = &use->arrays[use->count++];
    array->access = access;
    array->owner = owner;
    array->field = field;
    array->at.start = (intptr_t)data;
    array->at.bytes = array->at.span = bytes;
    array->at.axes = 0;
    return &array->at;
}

static void add_axis(footprint *f, int64_t stride, int64_t extent) {
    int last = f->axes - 1;
    f->span += stride * (extent - 1);
    if (extent == 1)
        return;
    if (!f->axes && stride == f->bytes) {
        f->bytes *= extent;
    } else if (f->axes && stride == f->strides[last] * f->extents[last]) {
        f->extents[last] *= extent;
    } else {
        f->strides[f->axes] = stride;
        f->extents[f->axes++] = extent;
    }
}

static void use_field(memory_use *use, access_kind access, const char *owner, const char *field,
                      const void *data, int64_t bytes, int64_t stride, int64_t rows) {
    if (data && bytes && rows)
        add_axis(add_array(use, access, owner, field, data, bytes), stride, rows);
}

void use_rows(memory_use *use, access_kind access, const char *name, const void *data,
              int64_t bytes, int64_t stride, int64_t rows) {
    use_field(use, access, "", name, data, bytes, stride, rows);
}

void use_bytes(memory_use *use, access_kind access, const char *name, const void *data,
               size_t bytes) {
    use_rows(use, access, name, data, (int64_t)bytes, 0, 1);
}

void use_view(memory_use *use, access_kind access, const char *name, const nib_view *view,
              nib_format type, const int64_t extents[MAX_AXES]) {
    if (!view->data)
        return;
    const int64_t strides[] = {view->column_stride, view->stream_stride, view->token_stride,
                               view->bank_stride, view->sample_stride};
    footprint *f = add_array(use, access, "", name, view->data, FORMATS[type].bits / 8);
    for (int i = 0; i < MAX_AXES; i++)
        add_axis(f, strides[i], extents[i]);
}

void use_matrix(memory_use *use, access_kind access, const char *owner, const nib_matrix *m) {
    use_field(use, access, owner, "data", m->data, matrix_row_bytes(m), m->data_stride, m->rows);
    if (m->scale_layout == NIB_SCALES_128X4)
        use_field(use, access, owner, "scales", m->scales, matrix_scales_size(m), 0, 1);
    else if (m->scales)
        use_field(use, access, owner, "scales", m->scales,
                  matrix_scale_cols(m) * matrix_scale_bytes(m), m->scale_stride,
                  matrix_scale_rows(m));
    use_field(use, access, owner, "zero_points", m->zero_points, 2 * matrix_zero_cols(m),
              m->zero_stride, m->rows);
    use_field(use, access, owner, "row_scales", m->row_scales, 4 * m->rows, 0, 1);
    use_field(use, READ, owner, "column_order", m->column_order, 4 * m->cols, 0, 1);
    use_field(use, READ, owner, "tensor_scales", m->tensor_scales, 4 * m->slices, 0, 1);
}

/* ---- Comparing ---- */

static bool spans_meet(const footprint *a, const footprint *b) {
    return a->start < b->start + b->span && b->start < a->start + a->span;
}

static int64_t widest_stride(const footprint *f) {
    int64_t widest = 0;
    for (int i = 0; i < f->axes; i++)
        widest = max_i64(widest, f->strides[i]);
    return widest;
}

/* Keeps the first step along an axis with this stride. Returns its extent, or 1 if there is none.
 */
static int64_t remove_axis(footprint *f, int64_t stride) {
    for (int i = 0; i < f->axes; i++)
        if (f->strides[i] == stride) {
            int64_t extent = f->extents[i];
            f->span -= stride * (extent - 1);
            f->strides[i] = f->strides[--f->axes];
            f->extents[i] = f->extents[f->axes];
            return extent;
        }
    return 1;
}

static bool share_bytes(footprint a, footprint b);

/* Whether they do once `a` has moved by `first` to `last` strides. */
static bool share_bytes_after_steps(footprint a, footprint b, int64_t stride, int64_t first,
                                    int64_t last) {
    first = max_i64(first, (b.start - a.start - a.span) / stride);
    a.start += first * stride;
    for (; first <= last && a.start < b.start + b.span; first++, a.start += stride)
        if (share_bytes(a, b))
            return true;
    return false;
}

/* Along a stride that both have, only the difference of two indices matters. So slices of one
 * buffer take a few steps, however many rows they have. */
static bool share_bytes(footprint a, footprint b) {
    int64_t stride = max_i64(widest_stride(&a), widest_stride(&b));
    if (!stride || !spans_meet(&a, &b))
        return spans_meet(&a, &b);
    int64_t last = remove_axis(&a, stride) - 1, first = 1 - remove_axis(&b, stride);
    return share_bytes_after_steps(a, b, stride, first, last);
}

static bool overlaps_itself(footprint f) {
    while (f.axes) {
        int64_t stride = widest_stride(&f), last = remove_axis(&f, stride) - 1;
        if (stride < f.span && share_bytes_after_steps(f, f, stride, 1, last))
            return true;
    }
    return false;
}

static bool is_same(const footprint *a, const footprint *b) {
    bool same = a->start == b->start && a->bytes == b->bytes && a->axes == b->axes;
    for (int i = 0; same && i < a->axes; i++)
        same = a->strides[i] == b->strides[i] && a->extents[i] == b->extents[i];
    return same;
}

static nib_status check_apart(const used_array *output, const used_array *other) {
    bool may_be_it = output->access == RESULT && other->access == READ_IN_PLACE;
    if ((output->access == RESULT && other->access == READ_FIRST) ||
        (may_be_it && is_same(&output->at, &other->at)) || !share_bytes(output->at, other->at))
        return NIB_OK;
    return BAD_ARGUMENT(
        "%s%s overlaps %s%s; %s", output->owner, output->field, other->owner, other->field,
        may_be_it ? "they must be the same array, with the same strides, or share no byte"
                  : "an output must share no byte with another array");
}

nib_status check_overlaps(const memory_use *use) {
    const used_array *end = use->arrays + use->count;
    for (const used_array *output = use->arrays; output < end; output++) {
        if (output->access != RESULT && output->access != WRITTEN)
            continue;
        if (output->at.axes && overlaps_itself(output->at))
            return BAD_ARGUMENT(
                "%s%s overlaps itself; an output's strides must keep its elements apart",
                output->owner, output->field);
        for (const used_array *other = use->arrays; other < end; other++)
            if (other != output && spans_meet(&output->at, &other->at))
                NIB_TRY(check_apart(output, other));
    }
    return NIB_OK;
}

nib_status check_apart_from(const char *owner, const nib_matrix *source, const char *name,
                            const void *output, size_t bytes) {
    memory_use use;
    use.count = 0;
    use_bytes(&use, WRITTEN, name, output, bytes);
    use_matrix(&use, READ, owner, source);
    return check_overlaps(&use);
}
