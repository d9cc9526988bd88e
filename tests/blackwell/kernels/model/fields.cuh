// The model's own reading of tcgen05's two descriptors. It accepts only the conservative subset.
#pragma once

#include "model/numbers.cuh"

struct shared_matrix {
    u32 start, leading, stride, swizzle; // bytes
};

DEVICE shared_matrix read_descriptor(u64 descriptor) {
    u32 mode = field(descriptor, 61, 3);
    REQUIRE(field(descriptor, 46, 15) == 1 && !field(descriptor, 14, 2) &&
                !field(descriptor, 30, 2) && mode % 2 == 0,
            "a shared-memory descriptor has a wrong fixed field");
    shared_matrix m = {16 * field(descriptor, 0, 14), 16 * field(descriptor, 16, 14),
                       16 * field(descriptor, 32, 14), mode ? 256u >> mode / 2 : 0};
    REQUIRE(!mode ||
                (m.start % (8 * m.swizzle) + 32 <= m.swizzle && m.stride % (8 * m.swizzle) == 0),
            "a swizzled matrix is not aligned to its pattern");
    return m;
}

DEVICE u32 address_of(const shared_matrix &m, u32 row, u32 byte) {
    u32 group = m.start + row / 8 * m.stride;
    if (!m.swizzle)
        return group + row % 8 * 16 + byte / 16 * m.leading + byte % 16;
    u32 plain = group + row % 8 * m.swizzle + byte;
    return plain ^ plain / 128 % (m.swizzle / 16) * 16;
}

DEVICE u32 byte_of(const shared_matrix &m, u32 row, u32 byte) {
    return *(const volatile u8 *)__cvta_shared_to_generic(address_of(m, row, byte));
}

// The kind is part of the instruction's name, which follows from the kernel's macros.
constexpr bool KIND_F16 = OPERAND == OPERAND_BF16 || OPERAND == OPERAND_F16;
constexpr bool KIND_FP4 = OPERAND == OPERAND_FP4;
constexpr int INSTRUCTION_K = KIND_F16 ? 16 : KIND_FP4 ? 64 : 32;
constexpr int INSTRUCTION_SCALES = X_GROUP ? INSTRUCTION_K / (X_GROUP + !X_GROUP) : 0;

struct multiplication {
    u32 n, a_scale_byte, b_scale_byte;
    number_type a, b, scales;
};

DEVICE number_type operand_type(u32 code) {
    REQUIRE(code == 1 || (code == 0 && !KIND_FP4), "an operand's type is outside the subset");
    return KIND_FP4 ? E2M1 : KIND_F16 ? (code ? BF16 : F16) : (code ? E5M2 : E4M3);
}

DEVICE multiplication read_instruction(u32 word) {
    multiplication m = {8 * field(word, 17, 6),
                        field(word, 29, 2),
                        field(word, 4, 2),
                        operand_type(field(word, 7, 3)),
                        operand_type(field(word, 10, 3)),
                        field(word, 23, 1) ? UE8M0 : UE4M3};
    REQUIRE(!field(word, 0, 4) && !field(word, 6, 1) && !field(word, 13, 4) && !field(word, 31, 1),
            "an instruction asks for sparsity, negation, transposition or a reserved bit");
    REQUIRE(16 * field(word, 24, 5) == 128 && m.n % 16 == 0 && m.n >= 16 && m.n <= 256,
            "an instruction's shape is outside the subset");
    if constexpr (INSTRUCTION_SCALES != 0) {
        REQUIRE(m.a_scale_byte % INSTRUCTION_SCALES == 0 &&
                    m.b_scale_byte % INSTRUCTION_SCALES == 0,
                "a scale id is not legal for this kind");
        REQUIRE(m.scales == UE8M0 || INSTRUCTION_SCALES == 4, "this kind takes only UE8M0 scales");
    } else {
        REQUIRE(field(word, 4, 2) == 1 && !field(word, 23, 1) && !field(word, 29, 2),
                "an unscaled instruction must sum in F32, with no scale fields");
        REQUIRE(!KIND_F16 || m.a == m.b, "the 16-bit operands differ in type");
    }
    return m;
}
