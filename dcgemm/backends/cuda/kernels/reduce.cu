// Sums C·conj(mate) over groups of columns, in double precision and in a fixed order.
//
// `lanes` neighbouring threads make each sum, of SUM_PARTS parts: a power is real.

#include "number.cuh"

struct Stack {
    const Number* values;
    i64 between, down, across;

    __device__ Number at(i64 matrix, i64 row, i64 column) const {
        return values[matrix * between + row * down + column * across];
    }
};

// The first group began `before` columns ahead of the block.
extern "C" __global__ void
reduce(Stack product, Stack mates, double* sums, i64 between, i64 rows, i64 columns, i64 groups, i64 length,
       i64 before, i64 lanes, i64 count) {
    const i64 thread = thread_number(), lane = thread % lanes, place = thread / lanes;
    const i64 matrix = place / (rows * groups), row = place / groups % rows;
    const i64 start = place % groups * length - before, stop = thread < count ? min(start + length, columns) : 0;
    double sum[2] = {};
#pragma unroll 4
    for (i64 column = max(start, 0ll) + lane; column < stop; column += lanes) {
        const Number c = product.at(matrix, row, column), mate = mates.at(matrix, row, column);
        for (int i = 0; i < PARTS; i++) {
            sum[0] += double(c.part[i]) * mate.part[i];
            sum[1] += double(c.part[i]) * mate.part[PARTS - 1 - i] * (i ? 1 : -1);
        }
    }
    for (int i = 0; i < SUM_PARTS; i++) {
        for (int distance = lanes / 2; distance; distance /= 2)
            sum[i] += __shfl_xor_sync(~0u, sum[i], distance);
        if (thread < count && !lane)
            sums[(matrix * between + place % (rows * groups)) * SUM_PARTS + i] = sum[i];
    }
}
