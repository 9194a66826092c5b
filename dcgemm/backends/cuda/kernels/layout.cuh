// How split.cu lays a block out for product.cu. Constants that are not defined here come from halves.py.
//
// A block is a sequence of slabs: matrix by matrix, tile of rows by tile of rows, then along K. A slab is
// stored just as the tensor cores read it from shared memory, so one plain bulk copy fetches it. Each of
// its rows holds four planes of 16 fp16 numbers:
//
//   real first | real second | imaginary first | imaginary second
//
// First and second are the head and the tail of 16 steps of K or, if FAST, the heads of 32 steps.
//
// 3M (THREE) takes 64 steps of K in three stages of two slabs: real parts, imaginary parts, and their sums.
// In those slabs, the places of "real" and "imaginary" hold 16 steps and the next 16.

#include "hopper.cuh"

enum Part { REAL, IMAGINARY, BOTH };
enum Plane { FIRST, SECOND };

constexpr int PLANE_DEPTH = 16;
constexpr int PLANE_BYTES = 2 * PLANE_DEPTH;
constexpr int SLAB_BYTES = TILE * ROW_BYTES;

struct Row {
    u32 largest;  // the bits of the largest real or imaginary part, without its sign
    u32 small;    // how many elements lie far below that
};

__device__ inline int start_of(int part, Plane plane) { return (2 * part + plane) * PLANE_BYTES; }

// Scaling by 2^-exponent brings the row's largest part into [2^14, 2^15), near the top of fp16's range.
// 3M leaves a bit more, for the sum of the parts.
__device__ inline int exponent(const Row& row) { return int(row.largest >> 23) - 127 - 14 + THREE; }

// x * 2^power. In two steps, since the factor alone may not fit a float.
__device__ inline float scaled(float x, int power) {
    power = max(power, -252);
    const int half = power >> 1;
    return x * __int_as_float((127 + half) << 23) * __int_as_float((127 + power - half) << 23);
}
