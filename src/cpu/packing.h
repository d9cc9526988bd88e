/* The CPU's packing, which is the same at every level.
 *
 * Every format is lowered to  value = scale * (code - zero) + offset,  with a code of 2 to 16 bits.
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
 * for all 16 lanes. First come `scale_fields` of `scale_width` bytes, then single bytes, then any
 * zero points. Padding is all zero bits.
 */
#ifndef NIB_CPU_PACKING_H
#define NIB_CPU_PACKING_H

#include "format/matrix.h"

/* A strip is two panels. With split halves, the first holds gates and the second their ups. */
enum { PANEL = 16, STRIP = 2 * PANEL, BLOCK = 32, LINE = 64 };

typedef enum code_kind {
    CODES_2,
    CODES_3,
    CODES_4,
    CODES_5,
    CODES_6,
    CODES_8, /* two's complement plus 128 */
    CODES_E2M1,
    CODES_IQ4,
    CODES_E4M3,
    CODES_BF16,
    CODES_F16,
} code_kind;

typedef enum scaling_kind {
    SCALE_PER_BLOCK,
    SCALE_PER_HALF,
    SCALE_AND_OFFSET, /* per block, and each row has its own zero */
} scaling_kind;

typedef enum header_kind {
    HEADER_NONE,
    HEADER_E8M0,
    HEADER_E4M3,
    HEADER_FLOAT,
    HEADER_SHARED, /* one float for the whole panel */
    HEADER_K,      /* Q4_K and Q5_K */
    HEADER_Q6_K,
    HEADER_IQ4_XS,
} header_kind;

typedef struct cpu_packing {
    code_kind codes;
    scaling_kind scaling;
    header_kind header;
    int zero;                                /* the code, after any table, of the value 0 */
    int scale_fields, scale_width, scale_at; /* `*_at` is the place in a GGUF block */
    int byte_fields, bytes_at;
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
    uint32_t nonzero; /* a bit for each row that holds anything but zeros */
} strip_rows;

static inline int64_t pair_of(int64_t col) { return col / 4 * 2 + col % 2; }
static inline int half_of(int64_t col) { return (int)(col / 2 % 2); }

static inline int code_bits(code_kind codes) {
    static const int bits[] = {2, 3, 4, 5, 6, 8, 4, 4, 8, 16, 16};
    return bits[codes];
}

/* The width of the first plane. Any other bits make a second. */
static inline int low_plane_bits(int bits) { return bits == 8 ? 8 : bits >= 4 ? 4 : 2; }

/* E2M1 is decoded to twice its value, an integer, and sums are scaled back. */
static inline double packing_unit(const cpu_packing *p) { return p->codes == CODES_E2M1 ? 0.5 : 1; }

/* The source rows of a panel are adjacent. */
typedef struct row_range {
    int64_t first;
    int count;
} row_range;

row_range packing_rows(const cpu_packing *p, int64_t panel);

cpu_packing cpu_packing_of(const nib_weights_desc *desc);
void cpu_pack(const cpu_packing *p, const nib_matrix *source, uint8_t *slice);
void cpu_unpack(const cpu_packing *p, const uint8_t *slice, const nib_matrix *to);

#endif
