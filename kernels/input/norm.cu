// Mix, normalise and quantise, in one pass over memory.
//
// A block takes a span of V: whole groups, and whole segments of the image's rows. It mixes the
// span into its scratch, finds each group's factor, and then writes each output from the scratch in
// the division among threads that suits it.
#include "input/mix.cuh"
#include "input/sink.cuh"

// ---- Normalising ----

DEVICE constexpr u32 lanes_for(u32 count) {
    return count > 16 ? 32 : count > 1 ? 2 * lanes_for((count + 1) / 2) : 1;
}

DEVICE void find_factors(const norm_args &args, scratch &s) {
    constexpr u32 LANES = lanes_for(GROUP_PARTIALS);
    NO_UNROLL for (u32 first = 0; first < GROUPS; first += THREADS / LANES) {
        u32 group = first + threadIdx.x / LANES, lane = threadIdx.x % LANES;
        float sum = 0.0f;
        _Pragma("unroll 8") for (u32 i = 0; i < GROUP_PARTIALS; i += LANES) {
            if (group < GROUPS && i + lane < GROUP_PARTIALS)
                sum += s.partials[group * GROUP_PARTIALS + i + lane];
        }
        UNROLL for (int step = 1; step < LANES; step *= 2) {
            sum += __shfl_xor_sync(ALL_LANES, sum, step);
        }
        if (group < GROUPS && lane == 0)
            s.factors[group] = rsqrtf(fmaf(sum, 1.0f / GROUP, args.epsilon));
    }
}

// Those past the first `count` are zero. UNIT divides N, `count`, `index` and the group.
template <int N, int UNIT>
DEVICE floats<N> normalised(const norm_args &args, const scratch &s, u32 index, int count) {
    constexpr int STEP = UNIT < 4 ? 1 : 4;
    floats<N> v = {};
    float factor = 0.0f;
    UNROLL for (int i = 0; i < N; i += STEP) {
        if (i / UNIT * UNIT >= count)
            break;
        if (i % UNIT == 0)
            factor = s.factors[GROUPS == 1 ? 0 : (index + i) / GROUP];
        const float *from = s.staged + staged_place(index + i);
        if constexpr (STEP == 4) {
            float4 four = *(const float4 *)from;
            v.at[i] = four.x, v.at[i + 1] = four.y, v.at[i + 2] = four.z, v.at[i + 3] = four.w;
        } else {
            v.at[i] = *from;
        }
        UNROLL for (int j = i; j < i + STEP; j++) {
            v.at[j] = __fmul_rn(factor, v.at[j]);
            v.at[j] = SCALED ? through(args.scale, v.at[j]) : v.at[j];
        }
    }
    return v;
}

template <int TYPE_>
DEVICE void write_floats(const norm_args &args, const scratch &s, const norm_view &view) {
    constexpr int N = common_divisor(PIECE, 16 / BYTES<TYPE_>);
    if (!view.data)
        return;
    _Pragma("unroll 2") for (u32 index = threadIdx.x * N; index < SPAN; index += THREADS * N) {
        store_piece<TYPE_, N>(view, place_of(index),
                              narrow<TYPE_>(normalised<N, N>(args, s, index, N)));
    }
}

// ---- The image ----

#if SEGMENT
constexpr bool MAY_SURVEY = NORMALISES || NEEDS_OUTER_SCALE;
static_assert(!COLUMN_ORDER && (SEGMENT == COLS || !MAY_SURVEY), "the host plans around these");

// A slot is a thread's turn at a chunk. A segment's slots cover its row's padding, and start where
// a scale's lanes can. A warp that surveys has one row.
constexpr u32 SEGMENT_SLOTS =
    rounded_up(SEGMENT, MAY_SURVEY || (MMQ && SEGMENT == COLS) ? 512 : 128) / CHUNK_COLS;
constexpr u32 SLOTS = SEGMENTS * SEGMENT_SLOTS;
constexpr u32 NO_CHUNK = 1 << 26; // beyond every row

struct slot_place {
    u32 segment, row_in_bank, row, chunk;
    u32 index; // in the span
    int count; // of values
};

DEVICE slot_place place_of_slot(u32 slot) {
    bool inside = SLOTS % 32 == 0 || slot < SLOTS;
    u32 segment = SEGMENTS > 1 && inside ? slot / SEGMENT_SLOTS : 0;
    u32 column = slot % SEGMENT_SLOTS * CHUNK_COLS;
    position row = position_in<COLS>(segment * SEGMENT);
    u32 bank_rows = (u64)gridDim.x * SPAN / COLS;
    return {segment,
            row.turn,
            (blockIdx.z * gridDim.y + blockIdx.y) * bank_rows + row.turn,
            inside ? (row.offset + column) / CHUNK_COLS : NO_CHUNK + slot % 32,
            segment * SEGMENT + column,
            !inside                                 ? 0
            : SEGMENT == SEGMENT_SLOTS * CHUNK_COLS ? (int)CHUNK_COLS
                                                    : SEGMENT - (int)column};
}

// A chunk stays as floats until its outer scale is known, and otherwise as codes.
struct held_chunk {
    float_chunk floats;
    coded_chunk coded;
};

DEVICE held_chunk read_slot(const norm_args &args, const scratch &s, const slot_place &at) {
    constexpr int UNIT = common_divisor(CHUNK_COLS, common_divisor(GROUP, SEGMENT));
    floats<CHUNK_COLS> read = normalised<CHUNK_COLS, UNIT>(args, s, at.index, at.count);
    values v;
    UNROLL for (int i = 0; i < CHUNK_COLS; i++) v.at[i] = read.at[i];
    held_chunk held = {chunk_of(v)};
    if (!NEEDS_OUTER_SCALE)
        held.coded = quantize(args.image, held.floats, 1.0f);
    return held;
}

// Whole warps agree on whether they have a slot.
template <typename Visit> DEVICE void for_each_slot(Visit visit) {
    NO_UNROLL for (u32 first = 0; first < SLOTS; first += THREADS) {
        if (rounded_up(SLOTS, 32) % THREADS == 0 || first + threadIdx.x < rounded_up(SLOTS, 32))
            visit(place_of_slot(first + threadIdx.x));
    }
}

DEVICE void survey_chunk(const held_chunk &held, u32 *surveys) {
    row_survey survey;
    if (NEEDS_OUTER_SCALE)
        survey.largest = row_amax_part(held.floats);
    else
        survey_scales(held.coded, survey);
    u32 largest = warp_max(survey.largest), least = MAY_BE_WIDE ? warp_max(~survey.least) : 0;
    if (threadIdx.x % 32 == 0) {
        atomicMax(surveys, largest);
        if (MAY_BE_WIDE)
            atomicMax(surveys + 1, least);
    }
}

DEVICE void write_image(const norm_args &args, scratch &s, float tensor_scale) {
    const input_args &image = args.image;
    const bool surveys = NORMALISES || (NEEDS_OUTER_SCALE && image.survey);
    held_chunk held = {};
    if (surveys) {
        for_each_slot([&](const slot_place &at) {
            held = read_slot(args, s, at);
            survey_chunk(held, s.surveys + 2 * at.segment);
        });
        __syncthreads();
    }
    for_each_slot([&](const slot_place &at) {
        if (!surveys || SLOTS > THREADS)
            held = read_slot(args, s, at);
        float outer = tensor_scale;
        normalisation norm = {};
        const u32 *survey = s.surveys + 2 * at.segment;
        if (NORMALISES)
            norm = normalisation_of({survey[0], ~survey[1]});
        else if (surveys)
            outer = scale_for(survey[0]);
        coded_chunk coded = NEEDS_OUTER_SCALE ? quantize(image, held.floats, outer) : held.coded;
        write_chunk(image, at.row, at.row_in_bank, at.chunk, 0, coded, norm);
        if (at.chunk == 0 && image.to_row_scales)
            write_row_scale(image, at.row, outer, norm);
    });
}

// Of 128 x 4 scales: the rows past the last, and any columns past the slots. Blocks share the rows.
DEVICE void clear_scale_padding(const input_args &image, u64 block, u64 blocks) {
    constexpr u32 ROW_SLOTS = COLS / SEGMENT * SEGMENT_SLOTS;
    u32 first = image.row_chunks > ROW_SLOTS ? 0 : image.rows;
    NO_UNROLL for (u64 row = first + block; row < image.padded_rows; row += blocks) {
        NO_UNROLL for (u32 chunk = (row < image.rows ? ROW_SLOTS : 0) + threadIdx.x * SCALE_LANES;
                       chunk < image.row_chunks; chunk += THREADS * SCALE_LANES) {
            write_scale(image, row, chunk, 0);
        }
    }
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    nib_norm(const __grid_constant__ norm_args args) {
    let_next_kernel_start();
    const u64 block = (u64)(blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    scratch &s = IN_SHARED ? *(scratch *)staged_tile : ((scratch *)args.scratch)[block];
    wait_for_previous_kernel();
    const float *outer = NEEDS_OUTER_SCALE ? args.image.tensor_scale : nullptr;
    const float tensor_scale = outer ? *outer : 1.0f;

    mix_span(args, s);
    if (!args.normalises)
        return;
    if (NORMALISES || NEEDS_OUTER_SCALE) {
        NO_UNROLL for (u32 i = threadIdx.x; i < 2 * SEGMENTS; i += THREADS) s.surveys[i] = 0;
    }
    __syncthreads();
    find_factors(args, s);
    __syncthreads();

#if SEGMENT
    if (args.image.to)
        write_image(args, s, tensor_scale);
    if (!TO_PREPARED && !MMQ && HAS_BYTE_SCALES && args.image.scales_128x4)
        clear_scale_padding(args.image, block, (u64)gridDim.x * gridDim.y * gridDim.z);
#else
    write_floats<FORMAT_F32>(args, s, args.unquantized);
#endif
    write_floats<FORMAT_F32>(args, s, args.f32);
    write_floats<FORMAT_BF16>(args, s, args.bf16);
    write_floats<FORMAT_F16>(args, s, args.f16);
}
