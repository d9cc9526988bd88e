/* A layer: where its parts lie in the checkpoint, and how they differ from the standard form.
 *
 * A convention only checks tensors and fills this description. One loader (load.c) serves them all.
 */
#ifndef NIB_IO_LAYER_H
#define NIB_IO_LAYER_H

#include "model.h"

/* From a convention, UNSUPPORTED or a FILE_ERROR lists the layer with the reason, and the rest of
 * the model is read. */
static inline nib_status check_refusal(const refusal *why) {
    return why->text[0] ? UNSUPPORTED("%s", why->text) : NIB_OK;
}

enum { MAX_EXPERTS = 1024, MAX_PARTS = 12 };

typedef enum code_order {
    CODES_BY_ROW,     /* the standard form */
    CODES_TRANSPOSED, /* its transpose, in units of the tensor's type */
    CODES_AWQ,        /* [K, N / 8] words of shuffled nibbles */
    CODES_IN_BYTES,   /* one signed integer to a byte */
    CODES_BY_TENS,    /* ten 3-bit codes to a word, as compressed-tensors once packed them */
    CODES_GGUF_FP4,   /* ggml's blocks, each with its scales */
} code_order;

typedef enum zero_order {
    ZEROS_SIGNED,           /* I8 or I16, shaped like the scales */
    ZEROS_PACKED_BY_COLUMN, /* [words, groups]: each column is a stream of N codes */
    ZEROS_PACKED_BY_ROW,    /* [groups, words]: each row is */
    ZEROS_LESS_ONE,         /* likewise, as in GPTQ's version 1 */
    ZEROS_AWQ,              /* by row, shuffled */
} zero_order;

/* Float scales as stored: `rows` x `cols` of them, each for `height` x `width` weights. */
typedef struct scale_grid {
    int64_t rows, cols, height, width;
    bool transposed, divides;
} scale_grid;

typedef struct layer {
    char *name;
    const nib_model *model;
    char *unsupported;
    nib_status refused_as;
    const char *convention;
    const scheme *scheme; /* the config's */
    nib_encoding stated;  /* the scheme's, unless a tensor of the layer states its own */
    bool exact;           /* as in a scheme */
    nib_encoding encoding, acts;
    int32_t experts; /* stacked along the first dimension of every part */
    int64_t n, k, bytes;
    nib_halves halves;

    const tensor *parts[MAX_PARTS]; /* those that the convention has looked at */
    int part_count;

    const tensor *codes;
    code_order code_order;
    bool offset_binary; /* integer codes count from -2^(bits-1) */

    const tensor *scales;
    scale_grid grid; /* unused by MX and NVFP4 */

    const tensor *zeros;
    zero_order zero_order;

    const tensor *group_index;                /* [K], where groups are not runs of columns */
    const tensor *tensor_scale, *input_scale; /* one float, or one for each expert */
    bool scales_divide;                       /* those two hold reciprocals */
    nib_format input_format;                  /* that input_scale is for */
    const tensor *row_scales;                 /* [N], in place of the tensor scale */
    const tensor *bias;

    /* A gathered layer has experts in place of parts, and a joined one copies its halves. */
    const struct layer **members;
    struct layer *gate_and_up;
} layer;

/* ---- For conventions (layer_tensors.c, scale_groups.c) ---- */

/* The tensor named layer + suffix, or NULL. The layer then answers for it. */
const tensor *layer_part(layer *l, const char *suffix);
nib_status layer_required_part(layer *l, const char *suffix, const tensor **part);

/* The scales named after a tensor NAME.weight, in any convention; NULL if it has none. */
const tensor *scales_beside(const nib_model *model, const tensor *weight);

nib_status layer_set_shape(layer *l, int64_t n, int64_t k);

/* Takes the optional tensor of one float. */
nib_status layer_scalar(layer *l, const char *suffix, const tensor **part);

/* Whether a convention's last group may be a partial one. This matters where no size is stated. */
typedef enum group_ends { GROUPS_WHOLE, GROUPS_RAGGED, GROUPS_EITHER } group_ends;

/* Fills the grid and the encoding's groups from l->scales, which is [rows, cols] once any
 * transposition is undone, and from l->group_index, which it drops if that is in order. */
nib_status layer_set_grid(layer *l, int64_t rows, int64_t cols, group_ends ends);

/* A stored group becomes several of the largest size that divides it, each with the same scale.
 * 0 if no size does. */
int32_t kernel_group(int64_t stored);

/* Code `index` of a little-endian stream whose 32-bit words lie `word_stride` bytes apart. */
static inline unsigned code_at(const uint8_t *stream, int64_t word_stride, int bits,
                               int64_t index) {
    int64_t byte = index * bits / 8;
    int shift = (int)(index * bits % 8);
    unsigned window = stream[byte / 4 * word_stride + byte % 4];
    if (shift + bits > 8)
        window |= (unsigned)stream[(byte + 1) / 4 * word_stride + (byte + 1) % 4] << 8;
    return window >> shift & ((1U << bits) - 1);
}

/* The inverse, into a stream of zeros. */
static inline void code_put(uint8_t *stream, int64_t word_stride, int bits, int64_t index,
                            unsigned code) {
    int64_t byte = index * bits / 8;
    unsigned window = code << (index * bits % 8);
    stream[byte / 4 * word_stride + byte % 4] |= (uint8_t)window;
    if (window >> 8)
        stream[(byte + 1) / 4 * word_stride + (byte + 1) % 4] |= (uint8_t)(window >> 8);
}

/* Keeps a refusal and its message in the layer, and later gives them as an error. */
nib_status layer_keep_refusal(layer *l, nib_status status);
nib_status layer_check_supported(const layer *l);

/* NONE for a width that has no format, and 0 for a format that is no integer. */
nib_format integer_format(int64_t bits);
int integer_bits(nib_format format);

/* ---- Conventions: each starts from a layer with its name and `codes` ---- */

typedef nib_status describer(layer *l);
describer describe_weight, describe_packed_weight, describe_qweight, describe_gpt_oss,
    describe_gguf;

/* Zero point `n` of a row in ZEROS_LESS_ONE, and whether the layer's can all be recovered. */
unsigned gptq_zero_point(const uint8_t *row, int bits, int64_t n);
nib_status gptq_check_zero_points(const layer *l);

bool gguf_holds_a_layer(const tensor *t);

/* Brings one expert's MXFP4 or NVFP4 blocks into standard form. */
void gguf_split_fp4(const layer *l, const uint8_t *blocks, uint8_t *codes, uint8_t *scales);

/* ---- For the model (layers.c, schemes.c, ownership.c, experts.c, load.c) ---- */

/* Describes the layer under whichever scheme of the config is its own. */
nib_status describe_quantised(describer *describe, layer *l);

/* Gives each tensor its layer, and each listed layer its bytes and any refusal that they earn. */
nib_status layers_claim_tensors(nib_model *model);
bool tensor_is_calibration(const tensor *t);

nib_status layers_discover(nib_model *model);
void layers_free(nib_model *model);

/* By the layer's name or its weight tensor's; NULL if there is none. */
const layer *layers_find(const nib_model *model, const char *name);

/* By exact name, among layers that layers_sort has ordered. */
layer *layers_search(layer *layers, int64_t count, const char *name);
void layers_sort(layer *layers, int64_t count);

/* The length of `name` without `suffix`; 0 if it does not end so. */
size_t stem_length(const char *name, const char *suffix);

/* Appends the gathered and joined layers to the listed ones. */
nib_status experts_gather(nib_model *model);
nib_status experts_find(const nib_model *model, const char *block, nib_experts_info *info);

nib_status layer_load(const layer *l, int32_t expert, nib_layer **loaded);

#endif
