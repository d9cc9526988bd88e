/* ggml's tensor types. Those that Nibble multiplies as they are come from the format table. */
#include <pthread.h>

#include "model.h"
#include "tables/formats.h"

enum { GGML_TYPES = 64 };

#define BLOCKS(name, elements, bytes, format)                                                      \
    { name, 8 * (bytes), DTYPE_OTHER, format, elements }

/* By ggml's number. A type with only a name is safetensors' type of that name. */
static dtype_info types[GGML_TYPES] = {
    [0] = {"F32"},
    [1] = {"F16"},
    [15] = BLOCKS("Q8_K", 256, 292, NIB_FORMAT_NONE),
    [24] = {"I8"},
    [25] = {"I16"},
    [26] = {"I32"},
    [27] = {"I64"},
    [28] = {"F64"},
    [30] = {"BF16"},
    [39] = BLOCKS("MXFP4", 32, 17, NIB_MXFP4),
    [40] = BLOCKS("NVFP4", 64, 36, NIB_NVFP4),
};

static void add_table_rows(void) {
    static char names[NIB_COUNT(FORMATS)][16];
    for (int format = 0; format < NIB_COUNT(FORMATS); format++) {
        const format_info *row = &FORMATS[format];
        if (row->element != ELEMENT_GGUF)
            continue;
        for (int i = 0; row->name[i]; i++)
            names[format][i] =
                (char)(row->name[i] >= 'a' ? row->name[i] - 'a' + 'A' : row->name[i]);
        types[row->gguf.number] = (dtype_info)BLOCKS(names[format], row->block, row->gguf.bytes,
                                                     row->takes ? format : NIB_FORMAT_NONE);
    }
}

const dtype_info *dtype_of_gguf(uint64_t number) {
    static const dtype_info unknown = {.name = "UNKNOWN", .block = 1};
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, add_table_rows);
    if (number >= GGML_TYPES || !types[number].name)
        return &unknown;
    return types[number].block ? &types[number] : dtype_find(types[number].name);
}
