// Writing ggml's matrix images (format/mmq.h).
#pragma once

#include "input/chunk.cuh"

constexpr int RECORD_HEADER_BYTES = 16, RECORD_BYTES = 144;
constexpr int RECORD_CHUNKS = (RECORD_BYTES - RECORD_HEADER_BYTES) / (4 * CODE_WORDS);

// Byte j of a block holds elements j and j + 16, so its two lanes trade words.
DEVICE words<2> in_split_order(const words<CODE_WORDS> &codes) {
    bool odd = threadIdx.x & 1;
    u32 traded = __shfl_xor_sync(ALL_LANES, odd ? codes.at[0] : codes.at[1], 1);
    u32 low = odd ? traded : codes.at[0], high = odd ? codes.at[1] : traded;
    u32 even_bytes = (low & 0x0F0F0F0F) | (high << 4 & 0xF0F0F0F0);
    u32 odd_bytes = (low >> 4 & 0x0F0F0F0F) | (high & 0xF0F0F0F0);
    return {__byte_perm(even_bytes, odd_bytes, 0x5140), __byte_perm(even_bytes, odd_bytes, 0x7362)};
}

// Every lane of the warp must call it.
DEVICE void write_mmq(const input_args &args, u32 row, u32 row_in_bank, u32 chunk,
                      const coded_chunk &coded) {
    u64 index = (u64)(row - row_in_bank) * (args.row_chunks / RECORD_CHUNKS) +
                (u64)(chunk / RECORD_CHUNKS) * args.bank_rows + row_in_bank;
    u8 *record = args.to + index * RECORD_BYTES;
    u32 place = chunk % RECORD_CHUNKS;
    u8 *payload = record + RECORD_HEADER_BYTES + place * (4 * CODE_WORDS);
    bool inside = chunk < args.row_chunks;
    if (MMQ == MMQ_MXFP4) {
        words<2> codes = in_split_order(coded.codes);
        u32 next_scale = __shfl_xor_sync(ALL_LANES, coded.scale, 2);
        if (inside)
            store_words(payload, codes);
        if (inside && place % 4 == 0)
            *(u32 *)(record + place) = coded.scale | next_scale << 8;
    } else if (inside) {
        store_words(payload, coded.codes);
        u32 pair = pack_f16(as_float(coded.scale), coded.sum);
        if (MMQ != MMQ_D2S6 && place % 2 == 0)
            ((u32 *)record)[place / 2] = MMQ == MMQ_D4 ? coded.scale : pair;
        if (MMQ == MMQ_D2S6 && place % 4 == 0)
            ((u16 *)record)[place / 4] = pair;
        if (MMQ == MMQ_D2S6 && place < 6)
            ((u16 *)record)[2 + place] = pair >> 16;
    }
}
