// Products of int8 on Hopper's tensor cores. One thread copies slabs into a ring in shared memory, and two
// warpgroups multiply 64 rows each. They work in rounds, each of which ends in what TASK says:
//
//   SAMPLES     a round is as much of K as 32 bits can sum, and is added to the result
//   MAGNITUDES  the one round raises a flag if any of its sums is under a threshold
//   RESIDUES    a round is a plane, and its sums are stored modulo that plane's modulus

#include "int8.cuh"

enum Task { SAMPLES, MAGNITUDES, RESIDUES };

constexpr int STAGE_BYTES = 3 * SLAB_BYTES;

struct Factor {
    const char* slabs;
    i64 between, tile_bytes, conjugate;
};

#define EIGHT(d, i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3]), \
                    "+r"(d[i + 4]), "+r"(d[i + 5]), "+r"(d[i + 6]), "+r"(d[i + 7])
#define HALF(d, i) EIGHT(d, i), EIGHT(d, i + 8), EIGHT(d, i + 16), EIGHT(d, i + 24), \
                   EIGHT(d, i + 32), EIGHT(d, i + 40), EIGHT(d, i + 48), EIGHT(d, i + 56)
#define ALL(d) HALF(d, 0), HALF(d, 64)
#define TEN(tens) "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, " \
                  "%" #tens "5, %" #tens "6, %" #tens "7, %" #tens "8, %" #tens "9, "

// Starts d = (keep ? d : 0) + a·bᵀ, for 64 rows of A, 256 of B, and 32 steps of K.
__device__ inline void multiply(int (&d)[SUMS], u64 a, u64 b, bool keep) {
    asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %130, 0;"
                 "  wgmma.mma_async.sync.aligned.m64n256k32.s32.s8.s8 {"
                 TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11)
                 "  %120, %121, %122, %123, %124, %125, %126, %127}, %128, %129, keep; }"
                 : ALL(d)
                 : "l"(a), "l"(b), "r"(int(keep)));
}

__device__ inline void meet_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Of every 16 rows of complex samples, 8 hold real parts and 8 imaginary ones, so a thread has all four
// products of an element.
__device__ inline void add_samples(const int (&d)[SUMS], const Result& result, const Place& place, bool first,
                                   double a_sign, double b_sign) {
    const i64 width = result.tiles_across * TILE / PARTS;
    const i64 corner = place.matrix * result.between + (place.down * width + place.across) * (TILE / PARTS);
    const Number* const old = first ? result.total : result.sum;
#pragma unroll
    for (int i = 0; i < SUMS; i++) {
        const int row = row_of(threadIdx.x, i), column = column_of(threadIdx.x, i);
        if ((PARTS == 2 && i % 8 > 1) || place.across + i / (SUMS / 2) >= result.tiles_across) continue;
        const auto element = [](int at) { return PARTS == 2 ? at / 16 * 8 + at % 8 : at; };
        const i64 at = corner + element(row) * width + element(column);
        Number sum = old ? old[at] : Number{};
        if constexpr (PARTS == 2) {
            sum.part[0] += d[i] - a_sign * b_sign * d[i + 6];
            sum.part[PARTS - 1] += b_sign * d[i + 4] + a_sign * d[i + 2];
        } else {
            sum.part[0] += d[i];
        }
        result.sum[at] = sum;
    }
}

#ifdef MODULI
__constant__ int moduli[] = MODULI;

// In the order in which the threads hold them, since only `rebuild` reads them.
__device__ inline void store_residues(const int (&d)[SUMS], int plane, uint4* residues) {
    const int modulus = moduli[plane / PARTS], inverse = __double2int_rn(0x1p37 / modulus);
    const auto reduced = [&](int i) { return d[i] - ((__mulhi(d[i], inverse) + 16) >> 5) * modulus; };
    const auto word = [&](int i) {
        return __byte_perm(__byte_perm(reduced(i), reduced(i + 1), 0x40),
                           __byte_perm(reduced(i + 2), reduced(i + 3), 0x40), 0x5410);
    };
    residues += (i64(blockIdx.x) * PLANES + plane) * (SUMS / 16 * THREADS) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < SUMS; i += 16)
        __stcs(residues + i / 16 * THREADS, make_uint4(word(i), word(i + 4), word(i + 8), word(i + 12)));
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS + 32, 1) __cluster_dims__(2, 1, 1)
product(Factor a, Factor b, Result result, int stages, int least, int* failed, uint4* residues) {
    extern __shared__ char memory[];
    __shared__ Barrier filled[RING], emptied[RING];
    const u32 ring = (shared_address(memory) + 1023) & ~1023;  // the swizzle repeats every 1024 bytes

    const Place place(result, blockIdx.x, TASK == SAMPLES ? PARTS : 1);
    if (!place.wanted || (TASK == RESIDUES && *failed)) return;
    if (threadIdx.x < RING) {
        filled[threadIdx.x].init(1);
        emptied[threadIdx.x].init(2 * THREADS / 32);  // a slot is filled for both thread blocks at once
        asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
    }
    meet_cluster();

#ifdef MODULI
    const int first = TASK == RESIDUES ? 0 : PLANES, end = TASK == RESIDUES ? PLANES : PLANES + 1;
    const auto length = [&](int) { return stages; };
    const auto start = [&](const Factor& x, int plane) {
        return i64(plane ^ (TASK == RESIDUES && PARTS == 2 && x.conjugate)) * stages;
    };
#else
    constexpr int CHAIN = (1 << 16) / ROW_BYTES;  // stages
    const int first = 0, end = (stages + CHAIN - 1) / CHAIN;
    const auto length = [&](int round) { return min(CHAIN, stages - round * CHAIN); };
    const auto start = [&](const Factor&, int round) { return i64(round) * CHAIN; };
#endif

    // The shuffle tells the compiler that a warp agrees, so descriptors stay in uniform registers.
    const int group = __shfl_sync(~0u, threadIdx.x / WARPGROUP, 0), lane = threadIdx.x % 32;
    u32 count = 0;  // of stages, through all rounds
    if (group < CONSUMERS) {
        int d[SUMS] = {};
        const auto release = [&](u32 stage) {
            if (lane < 2) emptied[stage % RING].arrive_in(lane);
        };
#pragma unroll 1
        for (int round = first; round < end; round++) {
#pragma unroll 1
            for (int stage = 0; stage < length(round); stage++, count++) {
                const u32 slot = ring + count % RING * STAGE_BYTES;
                const u64 of_a = descriptor(slot + group * SLAB_BYTES / CONSUMERS);
                const u64 of_b = descriptor(slot + SLAB_BYTES);
                filled[count % RING].wait(count / RING);
                asm volatile("wgmma.fence.sync.aligned;" : ALL(d)::"memory");
#pragma unroll
                for (int k = 0; k < ROW_BYTES; k += 32) multiply(d, of_a + k / 16, of_b + k / 16, stage || k);
                asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
                if (stage) release(count - 1);
            }
            asm volatile("wgmma.wait_group.sync.aligned 0;" : ALL(d)::"memory");
            release(count - 1);
            if (place.down >= result.tiles_down) continue;
#ifdef MODULI
            if (TASK == RESIDUES) store_residues(d, round, residues);
            if (TASK == MAGNITUDES) {
                int smallest = least;
#pragma unroll
                for (int i = 0; i < SUMS; i++) smallest = min(smallest, d[i]);
                if (smallest < least) *failed = 1;
            }
#else
            add_samples(d, result, place, round == first, a.conjugate ? -1 : 1, b.conjugate ? -1 : 1);
#endif
        }
    } else if (lane == 0) {
        // Each thread block fetches one tile of B. The last tile stands in for one that does not exist.
        const int half = blockIdx.x % 2;
        a.slabs += place.matrix * a.between + min(i64(place.down), result.tiles_down - 1) * a.tile_bytes;
        b.slabs += place.matrix * b.between + min(i64(place.across + half), result.tiles_across - 1) * b.tile_bytes;
#pragma unroll 1
        for (int round = first; round < end; round++) {
#pragma unroll 1
            for (int stage = 0; stage < length(round); stage++, count++) {
                const u32 slot = ring + count % RING * STAGE_BYTES;
                Barrier& arrival = filled[count % RING];
                emptied[count % RING].wait(count / RING - 1);  // a new barrier counts as past round -1
                arrival.expect(STAGE_BYTES);
                arrival.fetch(slot, a.slabs + (start(a, round) + stage) * SLAB_BYTES, SLAB_BYTES);
                arrival.fetch_for_both(slot + (1 + half) * SLAB_BYTES,
                                       b.slabs + (start(b, round) + stage) * SLAB_BYTES, SLAB_BYTES);
            }
        }
    }
    __syncwarp();
    meet_cluster();  // the other thread block still arrives at this one's barriers
}
