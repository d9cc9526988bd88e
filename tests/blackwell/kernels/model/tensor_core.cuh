// A warpgroup of the model's own plays the tensor core. It does no queued work until some warp is
// blocked on a commit behind it, and only then reads its operands.
#pragma once

#include "sm100/instructions.cuh"

constexpr int CORE_THREADS = 128, CORE_BARRIER = 15;

DEVICE void sync_core() {
    asm volatile("bar.sync %0, %1;" ::"n"(CORE_BARRIER), "n"(CORE_THREADS) : "memory");
}

// Hopper reads the same descriptor without bit 46. An identity times the matrix gives its bytes.
DEVICE void compare_with_wgmma(u64 descriptor, u32 row_bytes, u32 thread) {
    u32 first_m = thread / 32 * 16 + thread % 32 / 4, t = thread % 4, a[4], d[8] = {};
    UNROLL for (int i = 0; i < 4; i++) {
        u32 element = first_m + 8 * (i % 2) - (4 * t + 16 * (i / 2));
        a[i] = element < 4 ? 1 << 8 * element : 0;
    }
    __syncwarp();
    asm volatile("{.reg .pred p; setp.ne.u32 p, 0, 0; wgmma.fence.sync.aligned;"
                 "wgmma.mma_async.sync.aligned.m64n16k32.s32.u8.u8"
                 "{%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9, %10, %11}, %12, p;"
                 "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;}"
                 : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]), "+r"(d[4]), "+r"(d[5]),
                   "+r"(d[6]), "+r"(d[7])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor & ~(1ull << 46))
                 : "memory");
    shared_matrix matrix = read_descriptor(descriptor);
    UNROLL for (int i = 0; i < 8; i++) {
        u32 byte = first_m + 8 * (i / 2 % 2), row = 8 * (i / 4) + 2 * t + i % 2;
        REQUIRE(byte >= row_bytes || d[i] == byte_of(matrix, row, byte),
                "wgmma reads this descriptor differently");
    }
}

MODEL void perform_copy(const work &copy, u32 lane) {
    shared_matrix matrix = read_descriptor(copy.descriptor);
    for (u32 column = 0; column < 4; column++) {
        u32 word = 0;
        for (u32 byte = 0; byte < 4; byte++)
            word |= byte_of(matrix, lane % 32, 4 * column + byte) << 8 * byte;
        cell_at(copy.d, lane, column) = word;
    }
}

DEVICE double scale_of(u32 address, u32 first_byte, number_type type, u32 row, u32 k) {
    if (!INSTRUCTION_SCALES)
        return 1;
    u32 word = cell_at(address, row % 32, row / 32);
    for (u32 quarter = 1; quarter < 4; quarter++)
        REQUIRE(cell_at(address, 32 * quarter + row % 32, row / 32) == word,
                "the scales differ between quarters");
    return value_of(field(word, 8 * (first_byte + k * INSTRUCTION_SCALES / INSTRUCTION_K), 8),
                    type);
}

// Products are exact, and one instruction's sum is cut toward zero.
MODEL void perform_multiplication(const work &w, u32 lane) {
    constexpr int BITS = 256 / INSTRUCTION_K,
                  BLOCK = INSTRUCTION_K / (INSTRUCTION_SCALES + !INSTRUCTION_SCALES);
    block_state &state = block();
    multiplication m = read_instruction(w.instruction);
    shared_matrix matrix = read_descriptor(w.descriptor);
    for (u32 first = 0; first < INSTRUCTION_K; first += BLOCK) {
        double scale = scale_of(w.a_scales, m.a_scale_byte, m.scales, lane, first);
        for (u32 k = first; k < first + BLOCK; k++)
            state.a[k][lane] =
                scale *
                value_of(field(cell_at(w.a, lane, k * BITS / 32), k * BITS % 32, BITS), m.a);
        for (u32 n = lane; n < m.n; n += CORE_THREADS) {
            scale = scale_of(w.b_scales, m.b_scale_byte, m.scales, n, first);
            for (u32 k = first; k < first + BLOCK; k++) {
                u32 bytes = byte_of(matrix, n, k * BITS / 8);
                if (BITS == 16)
                    bytes |= byte_of(matrix, n, 2 * k + 1) << 8;
                state.b[n][k] = scale * value_of(field(bytes, k * BITS % 8, BITS), m.b);
            }
        }
    }
    sync_core();
    for (u32 n = 0; n < m.n; n++) {
        double sum = w.accumulate ? as_float(cell_at(w.d, lane, n)) : 0;
        UNROLL for (u32 k = 0; k < INSTRUCTION_K; k++) { sum += state.a[k][lane] * state.b[n][k]; }
        cell_at(w.d, lane, n) = as_bits(__double2float_rz(sum));
    }
}

DEVICE bool is_blocked(const warp_state &warp) {
    return warp.awaited.count &&
           block().now.barriers[warp.awaited.component - PHASES].phases < warp.awaited.count;
}

// Sets `due` past the first commit that a warp is blocked on. Leaves it if every warp has ended.
MODEL void wait_for_demand() {
    constexpr int MOST_LOOKS = 200000; // about a second
    auto &now = block().now;
    for (int ended = 0, looks = 0; now.due == now.done && ended < WARPS; __nanosleep(2000)) {
        REQUIRE(++looks < MOST_LOOKS, "a warp is stuck on one of Hopper's own barriers");
        under_lock([&](int) {
            u64 wanted = 0;
            int blocked = 0;
            ended = 0;
            for (const warp_state &warp : now.warps) {
                ended += warp.ended;
                blocked += is_blocked(warp);
                if (is_blocked(warp) && warp.awaited.component < PHASES + MBARRIERS)
                    wanted |= 1ull << warp.awaited.component - PHASES;
            }
            for (u32 i = now.done; i < now.issued && now.due == now.done; i++) {
                const work &w = block().queue[i % QUEUE_LENGTH];
                if (w.kind == COMMIT && wanted >> slot_of(w.barrier) & 1)
                    now.due = i + 1;
            }
            REQUIRE(now.due > now.done || !blocked || blocked + ended < WARPS,
                    "every warp waits for another");
        });
    }
}

DEVICE void perform_commit(u64 *barrier) {
    under_lock([&](int) {
        barrier_state &b = block().now.barriers[slot_of(barrier)];
        b.committed = false;
        count_arrivals(b, 1);
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
                     : "memory");
    });
}

DEVICE void play_tensor_core(u32 thread) {
    auto &now = block().now;
    for (u32 place = 0;;) {
        if (thread == 0) {
            under_lock([&](int) { now.done = place; });
            wait_for_demand();
        }
        __syncwarp();
        sync_core();
        u32 due = now.due;
        if (due == place)
            break;
        for (; place < due; place++) {
            const work &w = block().queue[place % QUEUE_LENGTH];
            if (w.kind != COMMIT)
                compare_with_wgmma(w.descriptor, w.kind == COPY ? 16 : 32, thread);
            if (w.kind == COPY)
                perform_copy(w, thread);
            else if (w.kind == MULTIPLY)
                perform_multiplication(w, thread);
            else if (thread == 0)
                perform_commit(w.barrier);
            __syncwarp();
            sync_core();
        }
    }
    REQUIRE(now.done == now.issued, "the block ends with work in flight");
    REQUIRE(!now.columns && now.relinquished, "the block ends without giving up tensor memory");
}
