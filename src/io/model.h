/* A model in memory: its mapped files, their tensors, its config, and the layers that they form.
 *
 * A container (safetensors.c, gguf.c) adds tensors. A convention (layer.h) turns tensors into
 * layers.
 */
#ifndef NIB_IO_MODEL_H
#define NIB_IO_MODEL_H

#include <inttypes.h>
#include <jansson.h>
#include <string.h>

#include "base/base.h"
#include "base/phrase.h"
#include "nibble_io.h"

enum { MAX_NAME_BYTES = 1024 };
_Static_assert(sizeof(phrase) >= MAX_NAME_BYTES + 64, "a phrase holds any name and a suffix");

/* A parsed value takes about 50 bytes, and an object or an array five times that, however short its
 * text. `items` bounds that memory, and counts them so. */
typedef struct json_limits {
    size_t bytes, items;
} json_limits;

static const json_limits CONFIG_LIMITS = {64 << 20, 1 << 22};
static const json_limits TABLE_LIMITS = {256 << 20, 1 << 24}; /* of a header or an index */

#define FILE_ERROR(path, format, ...) FAIL(NIB_ERROR_FILE, "%s: " format, path, ##__VA_ARGS__)
#define TENSOR_ERROR(t, format, ...)                                                               \
    FILE_ERROR((t)->file, "tensor %s: " format, (t)->name, ##__VA_ARGS__)

/* What follows the last dot, or all of the name. */
static inline const char *last_word(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot ? dot + 1 : name;
}

/* How much of a text a message quotes, for "%.*s": 60 bytes, less any part of a character. */
static inline int quoted_length(const char *text) {
    int length = (int)strnlen(text, 60);
    while (length && (text[length] & 0xC0) == 0x80)
        length--;
    return length;
}

/* Whether `word` is one of `words`, which have a space between each two. */
static inline bool is_listed(const char *words, const char *word) {
    size_t length = strlen(word);
    for (size_t own; *words; words += own + (words[own] == ' '))
        if ((own = strcspn(words, " ")) == length && !memcmp(words, word, length))
            return true;
    return false;
}

/* ---- Files ---- */

typedef struct mapped_file {
    char *path;
    const uint8_t *data; /* NULL for an empty file */
    size_t bytes;
    uint64_t device, inode;
} mapped_file;

nib_status file_map(const char *path, mapped_file *file);
void file_unmap(mapped_file *file);

/* `path` has room for PATH_MAX bytes. A dangling link exists, so that reading it reports it. */
nib_status path_join(char *path, const char *folder, const char *name);
bool path_exists(const char *path);

/* Names what people pass by mistake for a file of this `kind`, or else gives `cause`. */
nib_status refuse_other_file(const mapped_file *file, const char *kind, const char *cause);

/* Bad syntax is no failure: it leaves `value` NULL, and its cause in `error`. */
nib_status parse_json(const char *path, const char *text, size_t bytes, size_t most_items,
                      size_t flags, json_t **value, json_error_t *error);

/* A JSON object as Python writes it. `text` (optional) receives a copy, for the caller to free. */
nib_status file_read_json(const char *path, const json_limits *limits, json_t **object,
                          char **text);

/* ---- Tensors ---- */

/* The types that some convention tells apart. One bit each, so that a set of them is a mask. */
typedef enum dtype {
    DTYPE_OTHER = 0,
    DTYPE_F32 = 1 << 0,
    DTYPE_BF16 = 1 << 1,
    DTYPE_F16 = 1 << 2,
    DTYPE_E4M3 = 1 << 3,
    DTYPE_E8M0 = 1 << 4,
    DTYPE_F4 = 1 << 5,
    DTYPE_U8 = 1 << 6,
    DTYPE_I8 = 1 << 7,
    DTYPE_I32 = 1 << 8,
    DTYPE_I64 = 1 << 9,
    DTYPE_I16 = 1 << 10,
} dtype;

enum {
    DTYPES_FLOAT = DTYPE_F32 | DTYPE_BF16 | DTYPE_F16,
    DTYPES_EXPONENT = DTYPE_U8 | DTYPE_E8M0,
};

typedef struct dtype_info {
    const char *name;
    int bits; /* of an element, or of a block; 0 if unknown */
    dtype id;
    nib_format format;
    int block; /* elements in a block of a GGUF type, else 0 */
} dtype_info;

typedef struct tensor {
    char *name;
    const char *file;
    const dtype_info *type;
    int32_t rank;
    int64_t shape[NIB_MAX_RANK];
    int64_t count;   /* of elements */
    uint64_t offset; /* from the start of its file's data */
    const uint8_t *data;
    size_t bytes;
    const char *layer; /* the name of the listed layer that it belongs to, or NULL */
    uint8_t *owned;    /* its data, if that is freed with it */
} tensor;

/* NULL for an unknown name. */
const dtype_info *dtype_find(const char *name);

/* Never NULL: an unknown type has 0 bits. */
const dtype_info *dtype_of_gguf(uint64_t number);

/* Sets the count from the shape, and refuses one whose size in bits could overflow. */
nib_status tensor_count_elements(tensor *t);

void tensors_sort_by_offset(tensor *tensors, int64_t count);

static inline bool tensor_is(const tensor *t, unsigned types) { return (t->type->id & types) != 0; }

/* Element `index` of a float or exponent tensor, and of a signed integer one. */
float tensor_float(const tensor *t, int64_t index);
int64_t tensor_integer(const tensor *t, int64_t index);

/* Errors unless the tensor has one of these types, and unless it has this shape. */
nib_status tensor_expect_type(const tensor *t, unsigned types);
nib_status tensor_expect_shape(const tensor *t, int32_t rank, const int64_t *shape);
nib_status tensor_expect_matrix(const tensor *t, unsigned types, int64_t rows, int64_t cols);

/* ---- Config ---- */

typedef enum quant_method {
    METHOD_UNSTATED,
    METHOD_COMPRESSED_TENSORS,
    METHOD_MODELOPT,
    METHOD_GPTQ,
    METHOD_AWQ,
    METHOD_FP8,
    METHOD_MXFP4,
    METHOD_QUARK,
} quant_method;

/* Why something cannot be read; empty if it can. */
typedef struct refusal {
    char text[160];
} refusal;

/* What is stated of a layer's encoding. Zero leaves a field to the tensors, and a group of -1 is a
 * whole row. A flag demands the tensor that goes with it. */
typedef struct scheme {
    nib_encoding encoding;
    nib_format input_format; /* for which input_scale was calibrated */
    bool one_to_a_byte;      /* narrow integers are not packed */
    bool exact; /* zero means zero, and the layer keeps this encoding though a simpler one fits */
    nib_encoding acts; /* as in nib_layer_info */
    refusal unsupported;
} scheme;

enum { MAX_SCHEMES = 64 };

typedef struct model_config {
    char *text;          /* of config.json */
    refusal unknown;     /* which holds for every layer */
    refusal unsupported; /* which holds for the quantised ones */
    const char *foreign; /* the name of a method whose quantised layers Nibble cannot read */
    quant_method method;
    scheme schemes[MAX_SCHEMES];
    int scheme_count;
    json_t *named; /* from the name of a layer or module to the index of its scheme */
    bool some_symmetric, some_asymmetric; /* what GPTQ's and AWQ's schemes state */
    bool gptq_v1, gptq_v2, gptqmodel;
    bool scales_divide; /* FP8's weight_scale_inv really is an inverse */
    bool uncompressed;  /* weights are still floats, with their calibrated scales beside them */
    bool conv1d;        /* c_attn, c_fc and c_proj are stored as [K, N] */
} model_config;

nib_status config_read(const char *folder, model_config *config);

/* ---- The model ---- */

struct nib_model {
    char *path;
    mapped_file *files;
    int64_t file_count;
    tensor *tensors; /* sorted by name once every file is read */
    int64_t tensor_count;
    bool is_gguf;
    model_config config;
    struct layer *layers; /* the listed layers, then the gathered ones, each part sorted */
    int64_t layer_count, gathered_count;
};

/* Reads the tensors and the config at model->path. */
nib_status model_read_files(nib_model *model);

/* Appends to model->files, which may move. */
nib_status model_map_file(nib_model *model, const char *path);

/* Makes room for `count` more. */
nib_status model_reserve_tensors(nib_model *model, int64_t count);

/* Once all are there. Refuses a name that is there twice. */
nib_status model_sort_tensors(nib_model *model);

/* Appends the tensors of one file. */
nib_status safetensors_read(nib_model *model, const mapped_file *file);

/* The file that holds the tensor; NULL for one in the caller's memory. */
const mapped_file *model_file_of(const nib_model *model, const tensor *t);

/* Reading past the end of a mapped file raises SIGBUS, so this refuses one that has since shrunk.
 */
nib_status model_check_mapped(const nib_model *model, const tensor *t);

/* NULL if there is none. */
const tensor *model_tensor(const nib_model *model, const char *name);

/* ---- GGUF ---- */

typedef struct gguf_header {
    uint64_t tensors, table; /* how many this file has, and where their entries start */
    uint64_t alignment;
    uint64_t part, parts, all_tensors; /* of a split model; parts count from 0 */
} gguf_header;

bool file_is_gguf(const mapped_file *file);
nib_status gguf_read_header(const mapped_file *file, gguf_header *header);

/* Appends the tensors of one file. `first_alignment` is that of the model's first part. */
nib_status gguf_read_tensors(nib_model *model, const mapped_file *file, const gguf_header *header,
                             uint64_t first_alignment);

/* Reads the model's one mapped file, and the other parts if it is split. */
nib_status gguf_read(nib_model *model);

#endif
