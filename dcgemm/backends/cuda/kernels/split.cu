// The pad stage: scales each row of a complex64 block, and splits it into fp16 heads and tails.
//
// A warp takes 4 rows by 16 steps of K at a time, so it reads whole sectors whichever axis is contiguous.
// A thread block takes SPLIT_ROWS by SPLIT_DEPTH.

#include "layout.cuh"

constexpr int LANES_PER_ROW = PLANE_DEPTH / 2;
constexpr int THREADS = SPLIT_ROWS * LANES_PER_ROW;
constexpr u32 INFINITY_BITS = 0x7f800000;

// After scaling. Below LOSSY, fp16's underflow costs an element more than the split's own rounding does.
constexpr float SMALL = 0x1p7f;
constexpr float LOSSY = FAST ? 0x1p-14f : 0x1p-3f;

// What is true of some row of a tile.
struct Flaws {
    u32 lossy;   // an element is not finite, or too small to keep its precision
    u32 uneven;  // an element is not finite, or over a quarter of them are small
};

struct Block {
    const float2* values;
    i64 rows, depth, row_stride, depth_stride;
};

// One thread's row, and its pairs of elements along K.
struct Place {
    i64 row;  // counted through all matrices, each padded to whole tiles
    i64 first;
    i64 depth;  // 0 in the padding
    i64 stride;
    const float2* values;

    __device__ Place(const Block& block) {
        const u32 groups = (block.depth + SPLIT_DEPTH - 1) / SPLIT_DEPTH;
        const u32 row_groups = gridDim.x / groups;
        const i64 padded = (block.rows + TILE - 1) / TILE * TILE;
        // Consecutive thread blocks follow the order of memory.
        const bool along_k = block.depth_stride == 1;
        const u32 down = along_k ? blockIdx.x / groups : blockIdx.x % row_groups;
        const u32 along = along_k ? blockIdx.x % groups : blockIdx.x / row_groups;
        row = i64(down) * SPLIT_ROWS + threadIdx.x / LANES_PER_ROW;
        first = i64(along) * SPLIT_DEPTH + threadIdx.x % LANES_PER_ROW * 2;
        depth = row % padded < block.rows ? block.depth : 0;
        stride = block.depth_stride;
        values = block.values + row / padded * block.rows * block.depth + row % padded * block.row_stride;
    }

    __device__ float2 at(i64 k) const { return k < depth ? __ldg(values + k * stride) : make_float2(0, 0); }
};

// As integers, the bits of magnitudes sort like the numbers, with infinity and NaN on top.
__device__ inline u32 magnitude(float2 z) {
    return max(__float_as_uint(z.x) & 0x7fffffff, __float_as_uint(z.y) & 0x7fffffff);
}

__device__ inline u32 lanes_of_row() { return 0xffu << (threadIdx.x % 32 / LANES_PER_ROW * LANES_PER_ROW); }

// Rounds a pair to fp16, and leaves what the rounding missed in its place.
__device__ inline u32 take_halves(float2& pair) {
    u32 halves;
    float2 taken;
    asm("{ .reg .f16 x, y; cvt.rn.f16x2.f32 %0, %4, %3; mov.b32 {x, y}, %0;"
        "  cvt.f32.f16 %1, x; cvt.f32.f16 %2, y; }"
        : "=r"(halves), "=f"(taken.x), "=f"(taken.y)
        : "f"(pair.x), "f"(pair.y));
    pair = make_float2(pair.x - taken.x, pair.y - taken.y);
    return halves;
}

extern "C" __global__ void __launch_bounds__(THREADS)
measure(const float2* values, i64 height, i64 depth, i64 row_stride, i64 depth_stride, Row* rows) {
    const Place place({values, height, depth, row_stride, depth_stride});
    u32 largest = 0;
#pragma unroll
    for (int step = 0; step < SPLIT_DEPTH; step += PLANE_DEPTH) {
        const i64 k = place.first + step;
        largest = max(largest, max(magnitude(place.at(k)), magnitude(place.at(k + 1))));
    }
    largest = __reduce_max_sync(lanes_of_row(), largest);
    if (threadIdx.x % LANES_PER_ROW == 0) atomicMax(&rows[place.row].largest, largest);
}

extern "C" __global__ void __launch_bounds__(THREADS)
split(const float2* values, i64 height, i64 depth, i64 row_stride, i64 depth_stride, Row* rows,
      Flaws* flaws, char* __restrict__ slabs, i64 slabs_per_tile) {
    constexpr int STEPS = SPLIT_DEPTH / PLANE_DEPTH, SLAB_DEPTH = FAST ? 2 * PLANE_DEPTH : PLANE_DEPTH;
    const Place place({values, height, depth, row_stride, depth_stride});
    float2 pairs[STEPS][2];  // all loads are under way before the first store
#pragma unroll
    for (int step = 0; step < STEPS; step++)
        for (int i = 0; i < 2; i++) pairs[step][i] = place.at(place.first + step * PLANE_DEPTH + i);

    Row& row = rows[place.row];
    const int power = -exponent(row), in_tile = place.row % TILE, in_plane = place.first % PLANE_DEPTH * 2;
    const bool finite = row.largest < INFINITY_BITS, zero = !row.largest;
    char* const tile = slabs + place.row / TILE * slabs_per_tile * SLAB_BYTES;
    u32 small = 0;
    bool lossy = false;
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        const i64 k = place.first + step * PLANE_DEPTH;
        const i64 slab = THREE ? k / (4 * PLANE_DEPTH) * 6 + step / 2 % 2 : k / SLAB_DEPTH;
        if (slab >= slabs_per_tile) break;
        const float2(&z)[2] = pairs[step];
        for (int i = 0; i < 2; i++) {
            const float size = scaled(__uint_as_float(magnitude(z[i])), power);
            small += k + i < place.depth && !zero && size < SMALL;
            lossy |= magnitude(z[i]) && size < LOSSY;
        }
        float2 parts[3] = {{scaled(z[0].x, power), scaled(z[1].x, power)},
                           {scaled(z[0].y, power), scaled(z[1].y, power)}};
        parts[BOTH] = {parts[REAL].x + parts[IMAGINARY].x, parts[REAL].y + parts[IMAGINARY].y};
        for (int part = REAL; part <= (THREE ? BOTH : IMAGINARY); part++) {
            char* const target = tile + (slab + (THREE ? 2 * part : 0)) * SLAB_BYTES;
            const auto store = [&](Plane plane) {
                const int byte = swizzled(in_tile, start_of(THREE ? step % 2 : part, plane) + in_plane);
                *reinterpret_cast<u32*>(target + byte) = take_halves(parts[part]);
            };
            store(FAST && step % 2 ? SECOND : FIRST);
            if (!FAST) store(SECOND);
        }
    }
    small = __reduce_add_sync(lanes_of_row(), small);
    const bool counts = threadIdx.x % LANES_PER_ROW == 0 && small;
    const bool uneven = counts && atomicAdd(&row.small, small) + small > depth / 4;
    if (lossy || !finite) flaws[place.row / TILE].lossy = 1;
    if (uneven || !finite) flaws[place.row / TILE].uneven = 1;
}
