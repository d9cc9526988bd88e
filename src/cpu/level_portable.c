/* Any processor: the compiler maps 128-bit vectors to whatever it has. Only the F32 route. */
#define LANES 4
#define TARGET
#include "cpu/simd/epilogue.h"
#include "cpu/simd/stream.h"
#include "cpu/simd/tiles.h"

INLINE vint load_u8(const uint8_t *at) { return (vint){at[0], at[1], at[2], at[3]}; }

INLINE vint load_u16(const uint8_t *at) {
    uint16_t values[LANES];
    memcpy(values, at, sizeof values);
    return (vint){values[0], values[1], values[2], values[3]};
}

INLINE vfloat load_f16(const uint8_t *at) { return decode_f16((vbits)load_u16(at)); }

INLINE void store_f16(uint8_t *at, vfloat values) {
    for (int i = 0; i < LANES; i++)
        float_store(at, i, NIB_F16, values[i]);
}

INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c) { return a * b + c; }
INLINE vfloat lesser(vfloat a, vfloat b) { return choose(a < b, a, b); }
INLINE vfloat greater(vfloat a, vfloat b) { return choose(a > b, a, b); }

INLINE bool any_bits(vint value) { return value[0] | value[1] | value[2] | value[3]; }

INLINE vbits look_up_bytes(byte_table table, vbits indices) {
    uint8_t bytes[sizeof indices];
    memcpy(bytes, &indices, sizeof bytes);
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = table[bytes[i]];
    return load(bytes);
}

INLINE void load_entries(const uint32_t *table, int count, const uint16_t *indices, vbits *words) {
    for (int i = 0; i < count; i++)
        words[i] = (vbits){table[count * indices[0] + i], table[count * indices[2] + i],
                           table[count * indices[4] + i], table[count * indices[6] + i]};
}

INLINE vbits negate_bytes(vbits bytes, vbits signs) {
    vbytes is_negative = (vbytes)((vsigned_bytes)signs < 0);
    return (vbits)(((vbytes)bytes ^ is_negative) - is_negative);
}

const cpu_kernels portable_kernels = KERNELS;
