// The stages of a product from residues before and after its int8 products. backends/residues.py has the
// arithmetic, and gives the constants.

#include "int8.cuh"

constexpr int ROWS = 8, LANES = 32;  // of a thread block that pads; a lane takes every 32nd step, or 4 steps

__constant__ int moduli[] = MODULI;
__constant__ float digit_residues[COUNT][2][DIGITS] = DIGIT_RESIDUES;
__constant__ double weights[COUNT + 1][2][2] = WEIGHTS;

// A dense block, either of whose last two axes may be the fastest.
struct Block {
    const Number* values;
    i64 rows, depth, row_stride, depth_stride;

    // Rows are counted through all matrices, each padded to whole tiles. The padding is zero.
    __device__ Number at(i64 row, i64 k) const {
        const u32 padded = (rows + TILE - 1) / TILE * TILE, matrix = u32(row) / padded, own = u32(row) % padded;
        return own < rows && k < depth ? values[matrix * rows * depth + own * row_stride + k * depth_stride] : Number{};
    }
};

// Finds what 1 stands for in each row: 0 if the row is zero, and NaN if it can have no residues. The sums
// have a fixed order, so that the same block always gets the same scales.
extern "C" __global__ void __launch_bounds__(ROWS * LANES) measure(Block block, double* scales) {
    __shared__ double squares[ROWS][LANES], sizes[ROWS][LANES];
    const bool along_k = block.depth_stride == 1;
    const int row = along_k ? threadIdx.x / LANES : threadIdx.x % ROWS;
    const int lane = along_k ? threadIdx.x % LANES : threadIdx.x / ROWS;
    double square = 0, size = 0;
#pragma unroll 8
    for (i64 k = lane; k < block.depth; k += LANES) {
        const Number z = block.at(i64(blockIdx.x) * ROWS + row, k);
        for (int i = 0; i < PARTS; i++) square += double(z.part[i]) * z.part[i], size += fabs(z.part[i]);
    }
    squares[row][lane] = square, sizes[row][lane] = size;
    __syncthreads();
    if (lane) return;
    for (int other = 1; other < LANES; other++) square += squares[row][other], size += sizes[row][other];
    const bool fits = LEAST_SQUARE < square && square < GREATEST_SQUARE;
    scales[i64(blockIdx.x) * ROWS + row] = fits ? ldexp(1.0, -ilogb(NORM / sqrt(square))) : size ? nan("") : 0;
}

__device__ inline u32 low_bytes(const u32 (&words)[4]) {
    return __byte_perm(__byte_perm(words[0], words[1], 0x40), __byte_perm(words[2], words[3], 0x40), 0x5410);
}

// Adding 1.5 · 2²³ rounds a float to an integer, and leaves that in its low bits.
__device__ inline u32 residue(float value, float modulus, float inverse) {
    constexpr float ROUNDING = 0x1.8p23f;
    return __float_as_uint(fmaf(ROUNDING - fmaf(value, inverse, ROUNDING), modulus, value) + ROUNDING);
}

// A warp takes 4 rows by 32 steps, so it moves whole sectors whichever axis is contiguous.
extern "C" __global__ void __launch_bounds__(ROWS * LANES)
reduce(Block block, const double* scales, double magnitude_scale, char* slabs) {
    const u32 stages = (block.depth + ROW_BYTES - 1) / ROW_BYTES, groups = gridDim.x / stages;
    const bool along_k = block.depth_stride == 1;  // consecutive thread blocks follow the order of memory
    const u32 group = along_k ? blockIdx.x / stages : blockIdx.x % groups;
    const u32 stage = along_k ? blockIdx.x % stages : blockIdx.x / groups;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, byte = warp / 2 * 32 + lane % 8 * 4;
    const i64 row = i64(group) * ROWS + warp % 2 * 4 + lane / 8, first = i64(stage) * ROW_BYTES + byte;
    const double scale = scales[row], factor = scale > 0 ? 1 / scale : 0;

    float digits[4][PARTS][DIGITS];
    u32 words[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const Number z = factor ? block.at(row, first + i) : Number{};
        double size = 0;
        for (int part = 0; part < PARTS; part++) {
            double rest = z.part[part] * factor;
            size += fabs(rest);
#pragma unroll
            for (int digit = DIGITS - 1; digit >= 0; digit--) {
                constexpr double ROUNDING = 0x1.8p52;
                const double unit = 1ll << DIGIT_BITS * digit, rounded = fma(rest, 1 / unit, ROUNDING);
                digits[i][part][digit] = __double2loint(rounded);
                rest -= (rounded - ROUNDING) * unit;
            }
        }
        // A row of zeros has no error, so it passes every guard.
        words[i] = factor ? u32(fmin(size * magnitude_scale, 127.0)) : first + i < block.depth ? 127 : 0;
    }
    const i64 plane_bytes = i64(stages) * SLAB_BYTES;
    slabs += row / TILE * (PLANES + 1) * plane_bytes + i64(stage) * SLAB_BYTES + swizzled(row % TILE, byte);
    *(u32*)(slabs + PLANES * plane_bytes) = low_bytes(words);

#pragma unroll
    for (int which = 0; which < COUNT; which++) {
        constexpr int known[] = MODULI;
        const float modulus = known[which];
        u32 found[PARTS][4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float sums[2] = {};
            for (int part = 0; part < PARTS; part++)
                for (int digit = 0; digit < DIGITS; digit++)
                    sums[part] += digits[i][part][digit] * digit_residues[which][part][digit];
            for (int plane = 0; plane < PARTS; plane++)
                found[plane][i] = residue(plane ? sums[0] - sums[1] : sums[0] + sums[1], modulus, 1 / modulus);
        }
        for (int plane = 0; plane < PARTS; plane++)
            *(u32*)(slabs + (PARTS * which + plane) * plane_bytes) = low_bytes(found[plane]);
    }
}

struct Scales {
    const double* values;
    i64 between;
};

// A thread takes one word of each plane: four sums of a thread of the product.
extern "C" __global__ void
rebuild(const u32* residues, Result result, Scales a, Scales b, const int* failed, i64 count) {
    constexpr int WORDS = TILE * SQUARE / 4;
    const u32 block = thread_number() / WORDS, word = thread_number() % WORDS;
    const int thread = word / 4 % THREADS, first = word / 4 / THREADS * 16 + word % 4 * 4;
    const Place place(result, block, 1);
    const bool exists = place.down < result.tiles_down && place.across + first / (SUMS / 2) < result.tiles_across;
    if (!exists || !place.wanted || *failed) return;

    residues += i64(block) * PLANES * WORDS + word;
    double heads[4][PARTS] = {}, tails[4][PARTS] = {};
#pragma unroll
    for (int which = 0; which < COUNT; which++) {
        const u32 one = __ldcs(residues + PARTS * which * WORDS);
        const u32 other = PARTS == 2 ? __ldcs(residues + (PARTS * which + 1) * WORDS) : 0;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int u = (signed char)(one >> 8 * i), v = (signed char)(other >> 8 * i);
            for (int part = 0; part < PARTS; part++) {
                const double value = part ? u - v : u + v;
                heads[i][part] += value * weights[which][part][0];
                tails[i][part] += value * weights[which][part][1];
            }
        }
    }
    const double whole_head = weights[COUNT][0][0], whole_tail = weights[COUNT][0][1];
    const double inverse = 1 / (whole_head + whole_tail);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const i64 row = i64(place.down) * TILE + row_of(thread, first + i);
        const i64 column = i64(place.across) * TILE + column_of(thread, first + i);
        const i64 at = place.matrix * result.between + row * result.tiles_across * TILE + column;
        const double of_a = a.values[place.matrix * a.between + row], of_b = b.values[place.matrix * b.between + column];
        Number sum = result.total ? result.total[at] : Number{};
        for (int part = 0; part < PARTS; part++) {
            const double turns = rint(heads[i][part] * inverse);
            const double value = (heads[i][part] - turns * whole_head) + (tails[i][part] - turns * whole_tail);
            sum.part[part] += value * of_a * of_b;
        }
        result.sum[at] = sum;
    }
}
