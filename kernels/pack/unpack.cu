// Writes one 16-row tile per block back in standard form. A thread takes eight columns of a row.
#include "pack/standard.cuh"
#include "pack/tile.cuh"

DEVICE u32 standard_scale(u32 stored, int shift) {
    if (W_IS_MX)
        return mx_scale_code(stored, shift);
    float scale = scale_value(stored, shift);
    if (W_FORMAT == FORMAT_NVFP4)
        return scale != scale ? 0x7F : as_bits(scale * 0x1p-120f) >> 20;
    return float_scale_bits(scale);
}

DEVICE void write_group(const pack_args &args, const u8 *chunk, int row, int source, int column,
                        int shift) {
    int index = 2 * group_of_step(column % 64 / 16) + row % 2, group = group_of_column(column);
    if (W_GROUP && source % args.group_rows == 0) {
        u32 stored = load_field<SCALE_BYTES>(chunk + scale_offset(row / 2) + index * SCALE_BYTES);
        store_field<SCALE_BYTES>(scale_address(args, source, group), standard_scale(stored, shift));
    }
    if (W_ZEROS)
        *zero_address(args, source, group) =
            load_field<ZERO_BYTES>(chunk + zero_offset(row / 2) + index * ZERO_BYTES);
}

extern "C" __global__ void __launch_bounds__(PACK_THREADS)
    nibble_unpack(const __grid_constant__ pack_args args) {
    int row = threadIdx.x / (PACK_THREADS / 16), packed = 16 * blockIdx.x + row;
    if (packed >= args.n)
        return;
    int source = source_row(packed, args.n, args.split_halves);
    row_info info = ((const row_info *)(args.slice + args.row_info_offset))[packed];
    args.row_scales[source] = info.scale;
    for (i64 first = threadIdx.x % (PACK_THREADS / 16) * 8; first < args.k;
         first += PACK_THREADS / 2) {
        const u8 *chunk = chunk_of(args, first / CHUNK_K);
        if (first == 0 || group_of_column(first) != group_of_column(first - 1))
            write_group(args, chunk, row, source, first, info.shift);
        u8 *to = args.data + source * args.data_stride + first / 8 * W_BITS;
        u32 pending = 0;
        int bits = 0;
        for (int column = first; column < min(first + 8, (i64)args.k); column++) {
            pending |= read_code(chunk, row, column) << bits;
            for (bits += W_BITS; bits >= 8; bits -= 8, pending >>= 8)
                *to++ = pending;
        }
        if (bits)
            *to = pending;
    }
}
