// How blocks of int8 lie on the device, and how the results of their products do.
//
// A block is (matrix, tile of 128 rows, plane, stage of 128 steps of K, slab). A slab is stored just as the
// tensor cores read it from shared memory. A thread block multiplies one tile of A by two of B, and a cluster
// of two thread blocks shares those of B, so it makes a square of 256 rows.

#include "hopper.cuh"
#include "number.cuh"

constexpr int SLAB_BYTES = TILE * ROW_BYTES;
constexpr int SQUARE = 2 * TILE;
constexpr int THREADS = CONSUMERS * WARPGROUP;  // that hold sums
constexpr int SUMS = TILE * SQUARE / THREADS;  // of each of them
constexpr int BAND = 8;  // squares: about the square root of the number of clusters that run together

// The sums are padded to whole tiles.
struct Result {
    const Number* total;  // or null
    Number* sum;
    i64 between;  // elements from one matrix to the next
    i64 tiles_down, tiles_across, diagonal;
};

// Which tiles a thread block of the product multiplies.
struct Place {
    i64 matrix;
    int down, across;  // of A's tile and of B's first; either of a cluster's second tiles may not exist
    bool wanted;

    // Squares go down a band, column by column, so that those which run together share slabs in L2.
    __device__ Place(const Result& result, u32 block, int rows_per_element) {
        const int squares_down = (result.tiles_down + 1) / 2, squares_across = (result.tiles_across + 1) / 2;
        const int squares = squares_down * squares_across, square = block / 2 % squares;
        const int top = square / (BAND * squares_across) * BAND, height = min(BAND, squares_down - top);
        const int in_band = square - top * squares_across, row = top + in_band % height, column = in_band / height;
        matrix = block / 2 / squares, down = 2 * row + block % 2, across = 2 * column;
        wanted = i64(column - row - 1) * (SQUARE / rows_per_element) < result.diagonal;
    }
};

// Where a thread's sums lie in its thread block's result: of every 8 columns it holds 2, in 2 rows 8 apart.
__device__ inline int row_of(int thread, int sum) { return thread / 32 * 16 + thread % 32 / 4 + sum / 2 % 2 * 8; }
__device__ inline int column_of(int thread, int sum) { return sum / 4 * 8 + thread % 4 * 2 + sum % 2; }

#ifdef MODULI
constexpr int PLANES = PARTS * COUNT;  // of residues; the plane of magnitudes follows them
#endif
