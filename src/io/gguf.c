/* The GGUF container: counts, typed keys, a table of tensors, then their aligned data. Every length
 * is checked against what is left of the file before it is used. */
#include <errno.h>

#include "model.h"

enum {
    MAX_HEADER_BYTES = 256 << 20,
    MAX_TENSORS = 1 << 18,
    MAX_ARRAY_DEPTH = 8,
    MAX_GGUF_RANK = 4,
    DEFAULT_ALIGNMENT = 32,
    LEAST_ENTRY_BYTES = 24,
};

enum { VALUE_F32 = 6, VALUE_BOOL = 7, VALUE_STRING = 8, VALUE_ARRAY = 9, VALUE_F64 = 12 };
static const uint8_t value_bytes[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

typedef struct cursor {
    const mapped_file *file;
    uint64_t at;
} cursor;

typedef struct string {
    const char *text; /* not terminated */
    uint64_t length;
} string;

static nib_status check_room(const cursor *c, uint64_t count, uint64_t size) {
    if (count > (c->file->bytes - c->at) / size)
        return FILE_ERROR(c->file->path,
                          "cut short or damaged: the header needs more than the %" PRIu64
                          " bytes that follow byte %" PRIu64,
                          c->file->bytes - c->at, c->at);
    if (c->at + count * size > MAX_HEADER_BYTES)
        return FILE_ERROR(c->file->path, "its header is over the limit of %d bytes",
                          MAX_HEADER_BYTES);
    return NIB_OK;
}

static nib_status skip(cursor *c, uint64_t count, uint64_t size) {
    NIB_TRY(check_room(c, count, size));
    c->at += count * size;
    return NIB_OK;
}

static nib_status read_number(cursor *c, size_t bytes, uint64_t *number) {
    NIB_TRY(skip(c, 1, bytes));
    *number = 0;
    memcpy(number, c->file->data + c->at - bytes, bytes);
    return NIB_OK;
}

static nib_status read_string(cursor *c, string *result) {
    NIB_TRY(read_number(c, 8, &result->length));
    result->text = (const char *)c->file->data + c->at;
    return skip(c, result->length, 1);
}

/* ---- Keys ---- */

static nib_status skip_values(cursor *c, uint64_t type, uint64_t count, int depth) {
    if (type >= NIB_COUNT(value_bytes))
        return FILE_ERROR(c->file->path, "unknown value type %" PRIu64 " before byte %" PRIu64,
                          type, c->at);
    if (value_bytes[type])
        return skip(c, count, value_bytes[type]);
    if (type == VALUE_ARRAY && depth == MAX_ARRAY_DEPTH)
        return FILE_ERROR(c->file->path, "its arrays nest deeper than the limit of %d", depth);
    NIB_TRY(check_room(c, count, 8));
    for (uint64_t i = 0; i < count; i++) {
        uint64_t item_type = 0, items; /* a string is an array of bytes */
        if (type == VALUE_ARRAY)
            NIB_TRY(read_number(c, 4, &item_type));
        NIB_TRY(read_number(c, 8, &items));
        NIB_TRY(skip_values(c, item_type, items, depth + 1));
    }
    return NIB_OK;
}

static nib_status read_key(cursor *c, gguf_header *header) {
    const struct {
        const char *name;
        uint64_t *value;
    } wanted[] = {
        {"general.alignment", &header->alignment},
        {"split.no", &header->part},
        {"split.count", &header->parts},
        {"split.tensors.count", &header->all_tensors},
    };
    string key;
    uint64_t type;
    NIB_TRY(read_string(c, &key));
    NIB_TRY(read_number(c, 4, &type));
    for (int i = 0; i < NIB_COUNT(wanted); i++) {
        if (key.length != strlen(wanted[i].name) ||
            memcmp(key.text, wanted[i].name, key.length) != 0)
            continue;
        if (type >= VALUE_F64 || (type >= VALUE_F32 && type <= VALUE_ARRAY))
            return FILE_ERROR(c->file->path, "its key %s is not an integer", wanted[i].name);
        return read_number(c, value_bytes[type], wanted[i].value);
    }
    return skip_values(c, type, 1, 0);
}

/* Versions 2 and 3 differ only in that 3 may be big-endian. */
static nib_status read_version(cursor *c) {
    uint64_t version;
    NIB_TRY(skip(c, 1, strlen("GGUF")));
    NIB_TRY(read_number(c, 4, &version));
    if (version == 3 << 24)
        return FILE_ERROR(c->file->path, "a big-endian GGUF file; Nibble reads little-endian ones");
    if (version != 2 && version != 3)
        return FILE_ERROR(c->file->path, "GGUF version %" PRIu64 "; Nibble reads versions 2 and 3",
                          version);
    return NIB_OK;
}

bool file_is_gguf(const mapped_file *file) {
    return file->bytes >= 4 && !memcmp(file->data, "GGUF", 4);
}

nib_status gguf_read_header(const mapped_file *file, gguf_header *header) {
    if (!file_is_gguf(file))
        return refuse_other_file(file, "GGUF", "it does not start with \"GGUF\"");
    cursor c = {file, 0};
    uint64_t keys;
    *header = (gguf_header){.alignment = DEFAULT_ALIGNMENT};
    NIB_TRY(read_version(&c));
    NIB_TRY(read_number(&c, 8, &header->tensors));
    NIB_TRY(read_number(&c, 8, &keys));
    NIB_TRY(check_room(&c, keys, 13));
    for (uint64_t i = 0; i < keys; i++)
        NIB_TRY(read_key(&c, header));
    header->table = c.at;
    if (__builtin_popcountll(header->alignment) != 1 || header->alignment > UINT32_MAX)
        return FILE_ERROR(file->path, "general.alignment is %" PRIu64 ", not a 32-bit power of two",
                          header->alignment);
    return NIB_OK;
}

/* ---- Tensors ---- */

static nib_status read_name(cursor *c, tensor *t) {
    string name;
    NIB_TRY(read_string(c, &name));
    if (name.length > MAX_NAME_BYTES)
        return FILE_ERROR(t->file, "a tensor's name of %" PRIu64 " bytes is over the limit of %d",
                          name.length, MAX_NAME_BYTES);
    t->name = strndup(name.text, name.length);
    errno = 0;
    json_t *checked = json_string(t->name);
    if (!t->name || (!checked && errno == ENOMEM))
        return OUT_OF_MEMORY();
    bool is_text = checked && strlen(t->name) == name.length;
    json_decref(checked);
    if (!is_text)
        return FILE_ERROR(t->file, "the tensor name before byte %" PRIu64 " is not UTF-8 text",
                          c->at);
    return NIB_OK;
}

/* The file lists the fastest dimension first. */
static nib_status read_shape(cursor *c, tensor *t) {
    uint64_t rank, extent;
    NIB_TRY(read_number(c, 4, &rank));
    if (rank > MAX_GGUF_RANK)
        return TENSOR_ERROR(t, "its shape has %" PRIu64 " dimensions, and the limit is %d", rank,
                            MAX_GGUF_RANK);
    t->rank = (int32_t)rank;
    for (int32_t i = t->rank - 1; i >= 0; i--) {
        NIB_TRY(read_number(c, 8, &extent));
        t->shape[i] = extent > INT64_MAX ? INT64_MAX : (int64_t)extent;
    }
    return tensor_count_elements(t);
}

static nib_status read_entry(cursor *c, tensor *t) {
    uint64_t type;
    NIB_TRY(read_name(c, t));
    NIB_TRY(read_shape(c, t));
    NIB_TRY(read_number(c, 4, &type));
    NIB_TRY(read_number(c, 8, &t->offset));
    t->type = dtype_of_gguf(type);
    int64_t block = max_i64(t->type->block, 1), cols = t->rank ? t->shape[t->rank - 1] : 1;
    if (cols % block != 0)
        return TENSOR_ERROR(t, "K = %" PRId64 " is not a whole number of %s blocks of %" PRId64,
                            cols, t->type->name, block);
    t->bytes = (size_t)(t->count / block * t->type->bits / 8);
    return NIB_OK;
}

static uint64_t aligned(uint64_t offset, uint64_t alignment) {
    return (offset + alignment - 1) / alignment * alignment;
}

/* The gguf package aligns every part of a split model alike, but says so only in the first. */
static uint64_t choose_alignment(const cursor *c, const tensor *last, uint64_t own,
                                 uint64_t first) {
    uint64_t size = aligned(c->at, first) + aligned(last->offset + last->bytes, first);
    return own == DEFAULT_ALIGNMENT && size == c->file->bytes ? first : own;
}

/* `tensors` are in order of offset. One of an unknown type runs up to the next. */
static nib_status place_tensors(const cursor *c, tensor *tensors, int64_t count,
                                uint64_t alignment) {
    const mapped_file *file = c->file;
    uint64_t start =
        aligned(c->at, alignment) < file->bytes ? aligned(c->at, alignment) : file->bytes;
    uint64_t room = file->bytes - start, used = 0;
    for (tensor *t = tensors; t < tensors + count; t++) {
        if (t->offset % alignment != 0)
            return TENSOR_ERROR(
                t, "its offset %" PRIu64 " is not a multiple of the alignment, %" PRIu64, t->offset,
                alignment);
        if (t->offset > room || t->bytes > room - t->offset)
            return TENSOR_ERROR(t,
                                "the file is cut short: it needs %zu bytes at offset %" PRIu64
                                ", and there are %" PRIu64 " bytes of data",
                                t->bytes, t->offset, room);
        if (t->offset < used)
            return TENSOR_ERROR(t, "its data overlaps that of %s", t[-1].name);
        if (!t->type->bits)
            t->bytes = (t + 1 < tensors + count ? t[1].offset : room) - t->offset;
        t->data = file->data + start + t->offset;
        used = t->offset + t->bytes;
    }
    return NIB_OK;
}

nib_status gguf_read_tensors(nib_model *model, const mapped_file *file, const gguf_header *header,
                             uint64_t first_alignment) {
    cursor c = {file, header->table};
    NIB_TRY(check_room(&c, header->tensors, LEAST_ENTRY_BYTES));
    if (header->tensors + model->tensor_count > MAX_TENSORS)
        return FILE_ERROR(file->path,
                          "it brings the model to %" PRIu64 " tensors, and the limit is %d",
                          header->tensors + model->tensor_count, MAX_TENSORS);
    int64_t count = (int64_t)header->tensors;
    NIB_TRY(model_reserve_tensors(model, count));
    tensor *tensors = model->tensors + model->tensor_count;
    for (tensor *t = tensors; t < tensors + count; t++) {
        *t = (tensor){.file = file->path};
        model->tensor_count++;
        NIB_TRY(read_entry(&c, t));
    }
    if (!count)
        return NIB_OK;
    tensors_sort_by_offset(tensors, count);
    return place_tensors(
        &c, tensors, count,
        choose_alignment(&c, &tensors[count - 1], header->alignment, first_alignment));
}
