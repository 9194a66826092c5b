// sum = total + A·B on Hopper's tensor cores, by 4M or 3M over fp16 heads and tails.
//
// Each real product is tail·head + head·tail + head·head. Tensor cores truncate as they add, so they sum
// only one stage of K, the small terms first, and ordinary float32 additions carry the rest (Ootomo and
// Yokota, arXiv:2203.03341).
//
// A thread block makes one tile. One thread copies stages of A and B into a ring in shared memory. Two
// warpgroups take 64 rows each, and while one adds up its stage the other has the tensor cores.

#include "layout.cuh"

constexpr int SUMS = TILE / CONSUMERS * TILE / WARPGROUP;  // per thread and part
constexpr int BAND = 12;  // tiles: about the square root of the number of multiprocessors

#define EIGHT(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                    "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define ALL(d) EIGHT(d, 0), EIGHT(d, 8), EIGHT(d, 16), EIGHT(d, 24), \
               EIGHT(d, 32), EIGHT(d, 40), EIGHT(d, 48), EIGHT(d, 56)

// Starts d = (keep ? d : 0) + SIGN·a·bᵀ, for 64 rows of one plane and 128 of another.
template <int SIGN>
__device__ inline void multiply_planes(float (&d)[SUMS], u64 a, u64 b, bool keep) {
    asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %66, 0;"
                 "  wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16"
                 "  {%0,  %1,  %2,  %3,  %4,  %5,  %6,  %7,  %8,  %9,  %10, %11, %12, %13, %14, %15,"
                 "   %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31,"
                 "   %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47,"
                 "   %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63},"
                 "  %64, %65, keep, 1, %67, 0, 0; }"
                 : ALL(d)
                 : "l"(a), "l"(b), "r"(int(keep)), "n"(SIGN));
}

// partial = one stage of Ar·Br − Ai·Bi, or of Ar·Bi + Ai·Br; in 3M, of one real product.
template <Part PART>
__device__ inline void multiply_stage(float (&partial)[SUMS], u64 a, u64 b) {
    constexpr int SIGN = PART == REAL && !THREE ? -1 : 1;
    const auto add_term = [&](Plane of_a, Plane of_b, bool keep) {
#pragma unroll
        for (int slab = 0; slab < STAGE_BYTES; slab += SLAB_BYTES) {
            const auto at = [&](int part, Plane plane) { return (slab + start_of(part, plane)) >> 4; };
            multiply_planes<1>(partial, a + at(REAL, of_a), b + at(PART, of_b), keep || slab);
            multiply_planes<SIGN>(partial, a + at(IMAGINARY, of_a), b + at(1 - PART, of_b), true);
        }
    };
    asm volatile("wgmma.fence.sync.aligned;" : ALL(partial)::"memory");
    if (FAST) {
        add_term(SECOND, SECOND, false);
    } else {
        add_term(SECOND, FIRST, false);
        add_term(FIRST, SECOND, true);
    }
    add_term(FIRST, FIRST, true);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    asm volatile("wgmma.wait_group.sync.aligned 0;" : ALL(partial)::"memory");
}

__device__ inline void add(float (&sum)[SUMS], float factor, const float (&partial)[SUMS]) {
#pragma unroll
    for (int i = 0; i < SUMS; i++) sum[i] += factor * partial[i];
}

// Strides are from one matrix to the next, in bytes. The sums are padded to whole tiles.
extern "C" __global__ void __launch_bounds__((CONSUMERS + 1) * WARPGROUP, 1)
product(const char* a, i64 a_stride, const Row* __restrict__ a_rows, i64 a_rows_stride,
        const char* b, i64 b_stride, const Row* __restrict__ b_rows, i64 b_rows_stride,
        const float2* __restrict__ total, float2* __restrict__ sum, i64 sum_stride,
        int tiles_down, int tiles_across, int stages, int diagonal) {
    extern __shared__ char memory[];
    __shared__ Barrier filled[RING], emptied[RING];
    const u32 ring = (shared_address(memory) + 1023) & ~1023;  // the swizzle repeats every 1024 bytes

    // Tiles go down a band, column by column, so that those which run together share slabs in L2.
    const int tiles = tiles_down * tiles_across, matrix = blockIdx.x / tiles, tile = blockIdx.x % tiles;
    const int top = tile / (BAND * tiles_across) * BAND, height = min(BAND, tiles_down - top);
    const int in_band = tile - top * tiles_across, down = top + in_band % height, across = in_band / height;
    if ((across - down - 1) * TILE >= diagonal) return;  // none of the tile is wanted

    if (threadIdx.x < RING) {
        filled[threadIdx.x].init(1);
        emptied[threadIdx.x].init(CONSUMERS * WARPGROUP / 32);
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    __syncthreads();

    // The shuffle tells the compiler that a warp agrees, so descriptors stay in uniform registers.
    const int group = __shfl_sync(~0u, threadIdx.x / WARPGROUP, 0);
    if (group == CONSUMERS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");  // its registers go to the consumers
        if (threadIdx.x % WARPGROUP) return;
        a += matrix * a_stride + i64(down) * stages * STAGE_BYTES;
        b += matrix * b_stride + i64(across) * stages * STAGE_BYTES;
#pragma unroll 1
        for (int stage = 0; stage < stages; stage++, a += STAGE_BYTES, b += STAGE_BYTES) {
            const int slot = stage % RING;
            emptied[slot].wait(stage / RING - 1);  // a new barrier counts as past round -1
            filled[slot].expect(2 * STAGE_BYTES);
            filled[slot].fetch(ring + 2 * slot * STAGE_BYTES, a, STAGE_BYTES);
            filled[slot].fetch(ring + (2 * slot + 1) * STAGE_BYTES, b, STAGE_BYTES);
        }
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
        const int lane = threadIdx.x % 32, warp_row = threadIdx.x / 32 * 16;
        float real[SUMS] = {}, imaginary[SUMS] = {}, partial[SUMS] = {};
#pragma unroll 1
        for (int stage = 0; stage < stages; stage++) {
            const int slot = stage % RING;
            const u64 of_a = descriptor(ring + 2 * slot * STAGE_BYTES + group * SLAB_BYTES / CONSUMERS);
            const u64 of_b = descriptor(ring + (2 * slot + 1) * STAGE_BYTES);
            filled[slot].wait(stage / RING);
            multiply_stage<REAL>(partial, of_a, of_b);
            const int part = THREE ? stage % 3 : REAL;
            add(real, part == REAL ? 1 : part == IMAGINARY ? -1 : 0, partial);
            if (!THREE) multiply_stage<IMAGINARY>(partial, of_a, of_b);
            if (lane == 0) emptied[slot].arrive();
            add(imaginary, THREE && part != BOTH ? -1 : 1, partial);
        }

        // Of every 8 columns a thread holds 2, in 2 rows that are 8 apart.
        const auto below = [](int i) { return i / 2 % 2 * 8; };
        const auto beside = [](int i) { return i / 4 * 8 + i % 2; };
        const i64 row = i64(down) * TILE + warp_row + lane / 4, column = i64(across) * TILE + lane % 4 * 2;
        const i64 width = i64(tiles_across) * TILE;
        const i64 corner = matrix * sum_stride / sizeof(float2) + row * width + column;
        a_rows += matrix * a_rows_stride / sizeof(Row) + row;
        b_rows += matrix * b_rows_stride / sizeof(Row) + column;
        // In three passes, since a load would wait for every store before it.
#pragma unroll
        for (int i = 0; i < SUMS; i++) {
            const int power = exponent(a_rows[below(i)]) + exponent(b_rows[beside(i)]);
            real[i] = scaled(real[i], power);
            imaginary[i] = scaled(imaginary[i], power);
        }
        if (total) {
#pragma unroll
            for (int i = 0; i < SUMS; i += 2) {
                const float4 old = __ldcs((const float4*)(total + corner + below(i) * width + beside(i)));
                real[i] += old.x, imaginary[i] += old.y, real[i + 1] += old.z, imaginary[i + 1] += old.w;
            }
        }
#pragma unroll
        for (int i = 0; i < SUMS; i += 2) {
            const float4 pair = {real[i], imaginary[i], real[i + 1], imaginary[i + 1]};
            __stcs((float4*)(sum + corner + below(i) * width + beside(i)), pair);
        }
    }
}
