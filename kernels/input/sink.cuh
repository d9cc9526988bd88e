// Whichever form the kernel writes.
#pragma once

#include "input/mmq.cuh"
#include "input/prepared.cuh"
#include "input/quantize.cuh"
#include "input/standard.cuh"

// `slot` is the chunk's place in its tile. Every lane of the warp must call it.
DEVICE void write_chunk(const input_args &args, u32 row, u32 row_in_bank, u32 chunk, u32 slot,
                        const coded_chunk &coded, const normalisation &norm) {
    if (TO_PREPARED)
        write_prepared(args, row, chunk, slot, coded, norm);
    else if (MMQ)
        write_mmq(args, row, row_in_bank, chunk, coded);
    else
        write_standard(args, row, chunk, coded);
}

DEVICE void write_row_scale(const input_args &args, u32 row, float outer,
                            const normalisation &norm) {
    // NaN has one form, whichever source it came from.
    float scale = outer * row_scale_of(norm);
    args.to_row_scales[row] = scale != scale ? as_float(NAN_BITS) : scale;
    if (TO_PREPARED)
        args.wide_rows[row] = norm.wide;
}
