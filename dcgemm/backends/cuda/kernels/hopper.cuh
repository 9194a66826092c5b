// What the products on Hopper's tensor cores share: the barriers of a ring in shared memory, and its layout.

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

constexpr int WARPGROUP = 128, CONSUMERS = 2;
constexpr int ROW_BYTES = 128;  // of a slab

// The 128-byte swizzle, which spreads eight rows over the banks of shared memory.
__device__ inline int swizzled(int row, int byte) { return row * ROW_BYTES + (byte ^ (row % 8 * 16)); }

__device__ inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// How wgmma finds a slab: its address, 1024 bytes from eight rows to the next, and the swizzle.
__device__ inline u64 descriptor(u32 address) {
    return u64(address >> 4) | u64(8 * ROW_BYTES >> 4) << 32 | u64(1) << 62;
}

struct Barrier {
    u64 state;

    __device__ void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
    }

    __device__ void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    // At this barrier's twin in a thread block of the cluster.
    __device__ void arrive_in(u32 block) {
        asm volatile("{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
                     "  mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(shared_address(this)), "r"(block)
                     : "memory");
    }

    __device__ void wait(int round) {
        asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                     "  @!done bra again; }" ::"r"(shared_address(this)), "r"(round & 1) : "memory");
    }

    // Counts as an arrival once so many bytes have landed.
    __device__ void expect(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }

    __device__ void fetch(u32 target, const char* source, int bytes) {
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];"
                     ::"r"(shared_address(this)), "r"(target), "l"(source), "r"(bytes) : "memory");
    }

    // Into both thread blocks of a cluster, with one read of L2.
    __device__ void fetch_for_both(u32 target, const char* source, int bytes) {
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                     "  [%1], [%2], %3, [%0], %4;"
                     ::"r"(shared_address(this)), "r"(target), "l"(source), "r"(bytes), "h"((unsigned short)3)
                     : "memory");
    }
};
