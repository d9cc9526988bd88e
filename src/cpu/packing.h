/* The CPU's packing, which is the same at every level.
 *
 * Every format is lowered to  value = scale * (code - zero) + offset,  with a code of 1 to 16 bits.
 * A slice is its panels, then a `strip_rows` for each two of them, then any column order.
 * A panel is 16 rows, one to each lane of a vector: the headers, then the codes of every block.
 *
 * A block is 32 columns, in `bits` lines of 64 bytes. F16 is stored column by column, and BF16 pair
 * by pair. Other codes are split into planes of 8, 4, 2 or 1 bits, lowest bits first, with 4 bytes
 * to a lane.
 * Shifting and masking a line of a plane gives a quad: 4 adjacent columns, one in each byte.
 * A pair is the even or the odd columns of a quad, one in each half of a lane.
 *
 * A header holds the format's own scale bytes for one or more blocks, field by field, each field
 * for all 16 lanes. First come `scale_fields` of `scale_width` bytes, then the bytes that hold a
 * GGUF block's small integers, then any zero points. Padding is all zero bits.
 *
 * GGUF types with grids or trits would grow if their codes were written out, so they stay verbatim:
 * d is the header, and each 32-bit word of the rest of a GGUF block makes a line. Only a word that
 * is all signs has its bits reordered.
 */
#ifndef NIB_CPU_PACKING_H
#define NIB_CPU_PACKING_H

#include "format/matrix.h"

/* A strip is two panels. With split halves, the first holds gates and the second their ups. */
enum { PANEL = 16, STRIP = 2 * PANEL, BLOCK = 32, LINE = 64 };

/* What the main loops know of the weights. Each scale covers one of a block's `parts`. */
typedef struct weight_form {
    nib_format format;
    int parts;
    bool has_offsets; /* and then each row has its own zero in each part */
    int code_bits;    /* that hold every code, after any table; at least SMALL_CODE_BITS */
    int zero;         /* otherwise: the code, after any table, of the value 0 */
    bool is_verbatim;
} weight_form;

/* Signed bytes, as codes or in a codebook, are made unsigned by adding BYTE_ZERO. E2M1 is decoded
 * to twice its value, an integer, and sums are scaled back. */
enum { BYTE_ZERO = 128, E2M1_ZERO = 12 };

/* Narrower codes gain only in AVX2's loops, which find them with has_nibbles. */
enum { SMALL_CODE_BITS = 5 };

/* Kernels call these with constants. */
#define FOLDED static inline __attribute__((always_inline))

FOLDED weight_form form_of(nib_format format, bool has_zero_points) {
    const format_info *row = &FORMATS[format];
    bool is_bytes =
        row->gguf.codebook ? !row->zero : row->bits == 8 && row->element != ELEMENT_E4M3;
    /* A codebook's levels lie evenly about its zero. */
    int largest = is_bytes ? 255 : row->gguf.codebook ? 2 * row->zero : (1 << row->bits) - 1;
    return (weight_form){
        .format = format,
        .parts = (row->gguf.group ? row->gguf.group : row->block) == BLOCK / 2 ? 2 : 1,
        .has_offsets = has_zero_points || row->gguf.minimum,
        .code_bits = 32 - __builtin_clz(largest | 1 << (SMALL_CODE_BITS - 1)),
        .zero = is_bytes                       ? BYTE_ZERO
                : row->element == ELEMENT_E2M1 ? E2M1_ZERO
                                               : row->zero,
        .is_verbatim = row->gguf.grid.kind || row->gguf.has_trits,
    };
}

/* What the sums are scaled back by. */
static inline double unit_of(nib_format format) {
    const format_info *row = &FORMATS[format];
    return row->element == ELEMENT_E2M1 ? 0.5
           : row->gguf.grid.kind        ? 1.0 / row->gguf.grid.divisor
                                        : 1;
}

/* The byte of a GGUF block at which its verbatim words start. */
FOLDED int words_at(const gguf_layout *layout) {
    return layout->factors_at ? 0 : layout->bytes % 4;
}

/* The byte of a GGUF block at which its small integers start. */
FOLDED int small_bytes_at(const gguf_layout *layout) {
    const block_array *small = &layout->small;
    return small->high.width && small->high.at < small->low.at ? small->high.at : small->low.at;
}

/* The least for which a header serves `cols` columns. */
FOLDED int header_shift_of(int64_t cols) {
    return cols > BLOCK ? 64 - __builtin_clzll((uint64_t)(cols - 1) / BLOCK) : 0;
}

typedef struct cpu_packing {
    weight_form form;
    int scale_fields, scale_width, byte_fields;
    bool shares_scales; /* a header is one float for the whole panel */
    nib_format scale_type;
    int header_shift; /* a header serves 2^this blocks */
    int header_bytes;
    nib_halves halves;
    int64_t n, k, blocks, panels;
    int64_t codes_offset, panel_bytes, strips_offset, order_offset, slice_bytes;
} cpu_packing;

typedef struct strip_rows {
    float scales[STRIP];
    float gain;       /* at least 1, and at least any block scale or BF16 weight */
    float least;      /* at most the magnitude of any weight but zeros */
    uint32_t nonzero; /* a bit for each row that holds anything but zeros */
} strip_rows;

static inline int64_t pair_of(int64_t col) { return col / 4 * 2 + col % 2; }
static inline int half_of(int64_t col) { return (int)(col / 2 % 2); }

/* The width of the first plane. Any other bits make a second. */
static inline int low_plane_bits(int bits) {
    return bits == 8 ? 8 : bits >= 4 ? 4 : bits >= 2 ? 2 : 1;
}

/* The source rows of a panel are adjacent. */
typedef struct row_range {
    int64_t first;
    int count;
} row_range;

row_range packing_rows(const cpu_packing *p, int64_t panel);

cpu_packing cpu_packing_of(const nib_weights_desc *desc);
void cpu_pack(const cpu_packing *p, const nib_matrix *source, const nib_threads *threads,
              uint8_t *slice);
void cpu_unpack(const cpu_packing *p, const uint8_t *slice, const nib_matrix *to);

#endif
