// A K split across a cluster. Each block owns a run of split_share fragments of the tile. The
// others send it their partial sums, which it adds to its own in the order of their ranks.
//
// A block's inbox is float4 [other block][owned fragment][lane], apart from the ring, so that a
// sender need not wait for the owner to finish.
#pragma once

#include "tma/async.cuh"

// One lane's view of what the block sends to one other through distributed shared memory, or
// receives from one other. Only a tile's first `live` fragments hold anything.
struct parcel {
    int first, end; // the live fragments that the receiver owns
    u32 address;    // where fragment 0 would be
    u32 full;       // the receiver's barrier, which expects one arrival
};

constexpr int FRAGMENT_BYTES = 32 * sizeof(float4);

DEVICE parcel parcel_of(const gemm_args &args, int live, const u8 *shared, const u64 *full,
                        int owner, int place) {
    int first = owner * args.split_share;
    u32 inbox = shared_address(shared) + args.spare_offset + threadIdx.x % 32 * sizeof(float4);
    return {first, min(first + args.split_share, live),
            inbox + (place * args.split_share - first) * FRAGMENT_BYTES, shared_address(full)};
}

// `other` counts the other blocks.
DEVICE parcel outgoing(const gemm_args &args, int live, const u8 *shared, const u64 *full,
                       int other) {
    int rank = cluster_rank(), owner = other + (other >= rank);
    parcel to = parcel_of(args, live, shared, full, owner, rank - (rank > owner));
    u32 distance = address_in_block(full, owner) - to.full;
    return {to.first, to.end, to.address + distance, to.full + distance};
}

DEVICE parcel incoming(const gemm_args &args, int live, const u8 *shared, const u64 *full,
                       int other) {
    return parcel_of(args, live, shared, full, cluster_rank(), other);
}

// One thread calls it.
DEVICE void expect_parcels(const gemm_args &args, const parcel &own, u64 *full) {
    barrier_expect(full, (args.split_k - 1) * max(own.end - own.first, 0) * FRAGMENT_BYTES);
}

DEVICE void send_fragment(const parcel &to, int fragment, float4 v) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
                 "[%0], {%1, %2, %3, %4}, [%5];" ::"r"(to.address + fragment * FRAGMENT_BYTES),
                 "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(to.full)
                 : "memory");
}

DEVICE float4 received(const parcel &from, int fragment) {
    return *(const float4 *)__cvta_shared_to_generic(from.address + fragment * FRAGMENT_BYTES);
}
