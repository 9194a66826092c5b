// Turns 4- and 8-bit samples into slabs. It reads them from the host's pinned memory, so they cross as they
// are stored.

#include "int8.cuh"
#include "sample.cuh"

constexpr int RUN = 16 / sizeof(Sample);  // that a thread reads at once, which fills the link

// The samples are dense. `box` and `corner` give each its row in the upper 32 bits, counted through all
// matrices, and its step of K in the lower.
extern "C" __global__ void
turn(const uint4* runs, i64 samples, Box box, i64 corner, char* slabs, i64 tile_bytes, i64 count) {
    const i64 number = thread_number();
    if (number >= count) return;
    const uint4 run = runs[number];
#pragma unroll
    for (int i = 0; i < RUN; i++) {
        if (number * RUN + i >= samples) return;
        const i64 place = corner + box.offset(number * RUN + i);
        const u32 element = place >> 32, k = place;
        for (int part = 0; part < PARTS; part++) {
            const u32 row = PARTS == 2 ? element / 8 * 16 + part * 8 + element % 8 : element;
            char* const slab = slabs + row / TILE * tile_bytes + i64(k / ROW_BYTES) * SLAB_BYTES;
            slab[swizzled(row % TILE, k % ROW_BYTES)] = ((const Sample*)&run)[i].part(part);
        }
    }
}
