// HEMV and SYMV: one pass over pieces of a stored triangle, each element serving its mirror image too.
//
// A warp takes a tile, 16 bytes a lane wide and TILE_ROWS high. Column sums stay in its registers on the
// way down, and row sums are gathered across it. Both go to the result by atomic additions, which are in
// double precision: that keeps long sums accurate, and those of floats would flush subnormal numbers.

#include "number.cuh"

constexpr int LANES = 32, RUN = 16 / sizeof(Number), TILE_COLUMNS = LANES * RUN;
constexpr int GROUP = 8;  // rows that are loaded at once

struct alignas(16) Run {
    Number at[RUN];
};

struct Piece {
    const Run* values;  // each row is padded to whole runs
    i64 top, left, rows, columns;
    i64 mirrored;  // it lies transposed, and so stands in the other triangle
};

struct Vector {
    const Number* x;
    i64 stride;
    double* sums;

    __device__ Number at(i64 i) const { return x[i * stride]; }
    __device__ void add(i64 i, int part, REAL value) const { atomicAdd(sums + i * PARTS + part, value); }
};

// The sums across the warp, of row `lane / 4` in each lane. At each step a lane hands over half of its rows.
__device__ inline Number gathered(Number (&dots)[GROUP], int lane) {
#pragma unroll
    for (int bit = LANES / 2; bit; bit /= 2) {
        const int half = bit * GROUP / LANES;
#pragma unroll
        for (int i = 0; i < (half ? half : 1); i++)
            for (int part = 0; part < PARTS; part++) {
                const REAL first = dots[i].part[part], second = dots[i + half].part[part];
                const REAL kept = lane & bit ? second : first, given = lane & bit ? first : second;
                dots[i].part[part] = kept + __shfl_xor_sync(~0u, given, bit);
            }
    }
    return dots[0];
}

// `side` is the sign of row − column in the triangle. An EDGE tile meets the diagonal or the piece's rim.
template <bool EDGE>
__device__ void add_tile(const Piece& piece, int top, int left, int side, bool hermitian, const Vector& v) {
    const int lane = threadIdx.x % LANES, first = left + lane * RUN, pitch = (piece.columns + RUN - 1) / RUN;
    const auto has_row = [&](int row) { return !EDGE || row < piece.rows; };
    const auto has_column = [&](int j) { return !EDGE || first + j < piece.columns; };
    Run x = {}, sums = {};
#pragma unroll
    for (int j = 0; j < RUN; j++)
        if (has_column(j)) x.at[j] = v.at(piece.left + first + j);

#pragma unroll 1
    for (int row = top; row < top + TILE_ROWS && has_row(row); row += GROUP) {
        Run runs[GROUP] = {};
        Number dots[GROUP] = {};
#pragma unroll
        for (int i = 0; i < GROUP; i++)
            if (has_row(row + i) && has_column(0))
                (uint4&)runs[i] = __ldcs((const uint4*)piece.values + (row + i) * pitch + first / RUN);
#pragma unroll
        for (int i = 0; i < GROUP; i++) {
            if (!has_row(row + i)) continue;
            const Number of_row = v.at(piece.top + row + i);
#pragma unroll
            for (int j = 0; j < RUN; j++) {
                const i64 inside = EDGE ? side * (piece.top + row + i - piece.left - first - j) : 1;
                if (inside < 0 || !has_column(j)) continue;
                Number z = conjugated(runs[i].at[j], hermitian && piece.mirrored);
                if (PARTS == 2 && hermitian && !inside) z.part[PARTS - 1] = 0;
                add_product(dots[i], z, x.at[j]);
                if (inside) add_product(sums.at[j], conjugated(z, hermitian), of_row);
            }
        }
        const Number dot = gathered(dots, lane);
        const int mine = row + lane / (LANES / GROUP), part = lane % (LANES / GROUP);
        if (part < PARTS && has_row(mine))
            v.add(piece.top + mine, part, part ? dot.part[PARTS - 1] : dot.part[0]);
    }

    // Through shared memory, so that neighbouring lanes add to neighbouring addresses.
    __shared__ Run exchange[WARPS][LANES];
    Run* const ours = exchange[threadIdx.x / LANES];
    ours[lane] = sums;
    __syncwarp();
#pragma unroll
    for (int j = 0; j < RUN * PARTS; j++) {
        const int at = j * LANES + lane, column = left + at / PARTS;
        if (!EDGE || column < piece.columns) v.add(piece.left + column, at % PARTS, ((REAL*)ours)[at]);
    }
}

// The vectors' thread blocks are neighbours, so that all but the first find the tile in L2.
extern "C" __global__ void __launch_bounds__(WARPS * LANES)
add_pieces(const Piece* pieces, bool lower, bool hermitian, const Number* x, i64 vectors, i64 length,
           i64 vector_stride, i64 stride, double* sums) {
    const Piece piece = pieces[blockIdx.y];
    const u32 vector = blockIdx.x % u32(vectors);
    const u32 tile = blockIdx.x / u32(vectors) * WARPS + threadIdx.x / LANES;
    const u32 across = (piece.columns + TILE_COLUMNS - 1) / TILE_COLUMNS;
    const i64 top = i64(tile / across) * TILE_ROWS, left = tile % across * TILE_COLUMNS;
    const int side = lower != bool(piece.mirrored) ? 1 : -1;
    // How far into the triangle the tile's two outer corners lie.
    const i64 corner = piece.top + top - piece.left - left;
    const i64 one = side * (corner + TILE_ROWS - 1), other = side * (corner - TILE_COLUMNS + 1);
    if (top >= piece.rows || max(one, other) < 0) return;

    const Vector v = {x + vector * vector_stride, stride, sums + vector * length * PARTS};
    if (min(one, other) > 0 && top + TILE_ROWS <= piece.rows && left + TILE_COLUMNS <= piece.columns)
        add_tile<false>(piece, top, left, side, hermitian, v);
    else
        add_tile<true>(piece, top, left, side, hermitian, v);
}

extern "C" __global__ void
round_sums(const double* sums, Number* y, i64 length, i64 vector_stride, i64 stride, i64 count) {
    const i64 i = thread_number();
    for (int part = 0; part < PARTS && i < count; part++)
        y[i / length * vector_stride + i % length * stride].part[part] = sums[i * PARTS + part];
}
