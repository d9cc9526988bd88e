/* Vectors of LANES 32-bit lanes, and the primitives that a level supplies.
 *
 * A level defines LANES, TARGET and perhaps HAS_VNNI, includes the kernels, and defines the
 * primitives. The arguments of INLINE functions that pick a format or a size are constants. */
#ifndef NIB_SIMD_VECTOR_H
#define NIB_SIMD_VECTOR_H

#include "cpu/cpu.h"
#include "format/codec.h"

#ifndef HAS_VNNI
#define HAS_VNNI 0
#endif

#ifndef __has_feature
#define __has_feature(name) 0
#endif

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) ||                               \
    __has_feature(address_sanitizer) || !defined(__OPTIMIZE__)
/* In such builds, a copy of the kernels for each format takes minutes to compile. */
#define INLINE static inline TARGET
#define UNROLLED for
#define ROLLED for
#else
#define INLINE static inline __attribute__((always_inline)) TARGET
#ifdef __clang__
/* Given a count, Clang unrolls a loop before inlining has made its length a constant. */
#define UNROLLED _Pragma("clang loop unroll(full)") for
#else
#define UNROLLED _Pragma("GCC unroll 32") for
#endif
#define ROLLED _Pragma("GCC unroll 1") for
#endif
#define OUTLINE static __attribute__((noinline)) TARGET
#define VECTORISED _Pragma("omp simd") for

typedef float vfloat __attribute__((vector_size(4 * LANES)));
typedef int32_t vint __attribute__((vector_size(4 * LANES)));
typedef uint32_t vbits __attribute__((vector_size(4 * LANES)));
typedef uint16_t vhalves __attribute__((vector_size(4 * LANES)));
typedef int16_t vshort __attribute__((vector_size(4 * LANES)));
typedef uint8_t vbytes __attribute__((vector_size(4 * LANES)));
typedef int8_t vsigned_bytes __attribute__((vector_size(4 * LANES)));
typedef uint8_t byte_table __attribute__((vector_size(16)));

enum {
    INFINITY_BITS = 0x7F800000,
    STRIP_VECTORS = STRIP / LANES,
    HAS_INT8 = LANES >= 8,
    HAS_BF16 = HAS_VNNI,
    DOT_WORDS = HAS_INT8 && !HAS_VNNI ? 4 : 1, /* that dot_bytes takes at once */
};

/* LANES adjacent values, at any address. */
INLINE vint load_u8(const uint8_t *at);
INLINE vint load_u16(const uint8_t *at);
INLINE vfloat load_f16(const uint8_t *at);
INLINE void store_f16(uint8_t *at, vfloat values);

/* Fused, except at the portable level. */
INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c);

/* Each gives `b` if either is NaN. */
INLINE vfloat lesser(vfloat a, vfloat b);
INLINE vfloat greater(vfloat a, vfloat b);

INLINE bool any_bits(vint value);

/* Of bytes below 16. */
INLINE vbits look_up_bytes(byte_table table, vbits indices);

/* Only some levels have the rest. */
INLINE vbits absent(vbits arguments) {
    (void)arguments;
    __builtin_unreachable();
}

#if LANES >= 8
/* sum + unsigned bytes of `w` times signed bytes of `x`. Those of `w` are below 2^bits. */
INLINE vint dot_bytes(vint sum, const vbits w[DOT_WORDS], const int32_t x[DOT_WORDS], int bits);

/* The low halves' product plus the high halves', all signed. So it is a * b where a is from 0 to
 * 32767 and b fits in 16 bits. */
INLINE vint multiply_short(vint a, int32_t b);
#else
#define dot_bytes(sum, w, x, bits) ((vint)absent((vbits)(sum)))
#define multiply_short(a, b) ((vint)absent((vbits)(a)))
#endif

#if LANES >= 8 && !HAS_VNNI
/* Unsigned bytes of `w` times signed bytes of `x`, with each two neighbours added. */
INLINE vshort multiply_byte_pairs(vbits w, vbits x);
#else
#define multiply_byte_pairs(w, x) ((vshort)absent((w) + (x)))
#endif

#if LANES == 8
/* Hides where a value came from. GCC would otherwise regroup the terms of sums until they spill,
 * and turn comparisons into slower selections. */
INLINE vbits pinned(vbits value);
#else
#define pinned(value) absent(value)
#endif

#if LANES == 16
/* By the low 4 bits of each lane. */
INLINE vfloat look_up_floats(vfloat table, vbits indices);

/* Replaces each half of each lane by its entry in a table of 2^bits, from 256, which has a spare
 * entry at its end. `count` is 2 or 4. */
INLINE void look_up_entries(const uint16_t *table, int bits, vbits *indices, int count);
#else
#define look_up_floats(table, indices) ((vfloat)absent((vbits)(table) + (indices)))
#define look_up_entries(table, bits, indices, count) absent(*(indices))
#endif

#if LANES < 16
/* Loads an entry of `count` words, 1 or 2, for each lane. Its index is `indices[2 * lane]`. */
INLINE void load_entries(const uint32_t *table, int count, const uint16_t *indices, vbits *words);

/* Negates each byte whose byte of `signs` is negative. Only a byte of 0 may have a sign of 0. */
INLINE vbits negate_bytes(vbits bytes, vbits signs);
#else
#define load_entries(table, count, indices, words) (*(words) = absent(load(indices)))
#define negate_bytes(bytes, signs) absent((bytes) + (signs))
#endif

#if HAS_VNNI
INLINE vfloat dot_bf16(vfloat sum, vbits w, int32_t x);

/* By the low 5 or 6 bits of each half of a lane. */
INLINE vbits look_up_halves(vbits table, vbits indices);
INLINE vbits look_up_halves_in_two(vbits first, vbits second, vbits indices);
#else
#define dot_bf16(sum, w, x) ((vfloat)absent(w))
#define look_up_halves(table, indices) absent((table) + (indices))
#define look_up_halves_in_two(first, second, indices) absent((first) + (second) + (indices))
#endif

INLINE vbits load(const void *at) {
    vbits value;
    memcpy(&value, at, sizeof value);
    return value;
}

INLINE void store(void *at, vfloat value) { memcpy(at, &value, sizeof value); }

INLINE vint splat_int(int32_t value) { return (vint){0} + value; }
INLINE vfloat splat(float value) { return value - (vfloat){0}; }
INLINE vbits lane_numbers(void) {
    return load((const uint32_t[]){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15});
}

/* How many words' byte pairs can be summed in 16 bits, for codes below 2^bits. */
INLINE int words_in_a_short(int bits) { return 1 << (7 - bits); }

INLINE vfloat to_float(vint value) { return __builtin_convertvector(value, vfloat); }
INLINE vint truncated(vfloat value) { return __builtin_convertvector(value, vint); }

/* `mask` is the result of a comparison. */
INLINE vfloat choose(vint mask, vfloat yes, vfloat no) {
    return (vfloat)((mask & (vint)yes) | (~mask & (vint)no));
}

/* From the low half of each lane. Read as normal, a subnormal gives half of itself plus 2^-15. */
INLINE vfloat decode_f16(vbits codes) {
    vbits magnitude = (codes & 0x7FFF) << 13;
    vfloat normal = (vfloat)(magnitude + (112 << 23));
    vbits value = (vbits)lesser(normal, 2 * normal - 0x1p-14F);
    vbits special = (vbits)(magnitude >= 31 << 23) & INFINITY_BITS;
    return (vfloat)(value | special | (codes & 0x8000) << 16);
}

INLINE vfloat load_floats(const uint8_t *array, int64_t index, nib_format type) {
    if (type == NIB_F32)
        return (vfloat)load(array + 4 * index);
    return type == NIB_F16 ? load_f16(array + 2 * index)
                           : (vfloat)((vbits)load_u16(array + 2 * index) << 16);
}

#endif
