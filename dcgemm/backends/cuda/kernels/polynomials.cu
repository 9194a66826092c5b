// sums = table * powers, as cpu/polynomials.py has it. Constants that are not defined here come from series.py.
//
// A thread holds 16 bytes of x, builds their powers in registers, and adds each to the sums of ROWS rows.
// Tensor cores would not help: with a few dozen terms, storing the sums takes longer than computing them.

#include "number.cuh"

constexpr bool COMPLEX_X = PARTS == 2;
constexpr int LANES = 16 / sizeof(REAL);

struct alignas(16) Vector {
    REAL lane[LANES];
};

__device__ inline Vector times(const Vector& a, const Vector& b) {
    Vector c;
#pragma unroll
    for (int i = 0; i < LANES; i += 2) {
        const REAL ar = a.lane[i], ai = a.lane[i + 1], br = b.lane[i], bi = b.lane[i + 1];
        c.lane[i] = COMPLEX_X ? ar * br - ai * bi : ar * br;
        c.lane[i + 1] = COMPLEX_X ? ar * bi + ai * br : ai * bi;
    }
    return c;
}

__device__ inline void add_term(Vector (&sums)[ROWS], const Vector* coefficients, const Vector& power) {
#pragma unroll
    for (int first = 0; first < ROWS; first += LANES) {
        const Vector some = coefficients[first / LANES];
#pragma unroll
        for (int row = 0; row < LANES; row++)
#pragma unroll
            for (int i = 0; i < LANES; i++) sums[first + row].lane[i] += some.lane[row] * power.lane[i];
    }
}

// The table is (group, term, row), and blockIdx.y is the group. Lengths count vectors.
extern "C" __global__ void __launch_bounds__(THREADS)
polynomials(const Vector* table, int terms, const Vector* x, i64 length, Vector* result, int rows) {
    constexpr int TERM = ROWS / LANES;
    extern __shared__ Vector group[];
    for (int i = threadIdx.x; i < terms * TERM; i += THREADS) group[i] = table[blockIdx.y * terms * TERM + i];
    __syncthreads();
    const i64 at = thread_number();
    if (at >= length) return;

    const Vector argument = x[at];
    Vector sums[ROWS] = {}, power = argument, one;
#pragma unroll 2
    for (int k = 2; k < terms; k++) {
        power = times(power, argument);
        add_term(sums, group + k * TERM, power);
    }
    // The largest terms of a Taylor series come last, so that the others are rounded less.
#pragma unroll
    for (int i = 0; i < LANES; i++) one.lane[i] = COMPLEX_X && i % 2 ? 0 : 1;
    add_term(sums, group + TERM, argument);
    add_term(sums, group, one);

#pragma unroll
    for (int row = 0; row < ROWS; row += 1 + COMPLEX_TABLE) {
#if COMPLEX_TABLE
#pragma unroll
        for (int i = 0; i < LANES; i += 2) {
            sums[row].lane[i] -= sums[row + 1].lane[i + 1];
            sums[row].lane[i + 1] += sums[row + 1].lane[i];
        }
#endif
        const int stored = (blockIdx.y * ROWS + row) >> COMPLEX_TABLE;
        if (stored < rows) result[stored * length + at] = sums[row];
    }
}
