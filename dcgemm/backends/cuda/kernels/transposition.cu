// Sorts a sparse matrix's entries by column, stably: a count, a scan and a scatter for each digit.
// A block takes TILE entries. The constants come from transposition.py.

using u32 = unsigned;
using u64 = unsigned long long;

template <int BYTES> struct Word;
template <> struct Word<1> { using type = unsigned char; };
template <> struct Word<2> { using type = unsigned short; };
template <> struct Word<4> { using type = u32; };
template <> struct Word<8> { using type = u64; };
template <> struct Word<16> { using type = uint4; };

using Index = Word<INDEX_BYTES>::type;
using Value = Word<VALUE_BYTES>::type;

constexpr int DIGITS = 1 << BITS, WARPS = THREADS / 32, ITEMS = TILE / THREADS;
constexpr u32 ALL_LANES = 0xffffffff;
static_assert(DIGITS <= THREADS && TILE % THREADS == 0, "a thread scans one digit, and holds whole items");

__device__ inline u32 digit(Index column, int shift) { return u32(column >> shift) & (DIGITS - 1); }

__device__ inline u32 tile_length(u32 entries) { return min(u32(TILE), entries - blockIdx.x * TILE); }

// A warp holds consecutive entries, so that ranking them item by item keeps their order.
__device__ inline u32 held(int item) { return (threadIdx.x / 32 * ITEMS + item) * 32 + threadIdx.x % 32; }

// The last row from `low` to `high` that starts at the entry or before it.
__device__ inline Index row_of(const Index* indptr, Index low, Index high, u32 entry) {
    while (low < high) {
        const Index middle = high - (high - low) / 2;
        if (indptr[middle] <= entry) low = middle;
        else high = middle - 1;
    }
    return low;
}

extern "C" __global__ void __launch_bounds__(THREADS)
expand(const Index* __restrict__ indptr, u64 height, u32 entries, Index* __restrict__ rows) {
    __shared__ Index bounds[2];
    const u32 base = blockIdx.x * TILE, length = tile_length(entries);
    if (threadIdx.x < 2) bounds[threadIdx.x] = row_of(indptr, 0, height - 1, base + threadIdx.x * (length - 1));
    __syncthreads();
    for (u32 at = threadIdx.x; at < length; at += THREADS)
        rows[base + at] = row_of(indptr, bounds[0], bounds[1], base + at);
}

// Fills table[digit][tile]. Its running sum says where each tile's entries of each digit go.
extern "C" __global__ void __launch_bounds__(THREADS)
count(const Index* __restrict__ columns, u32 entries, int shift, u32* __restrict__ table) {
    __shared__ u32 counts[DIGITS];
    const u32 base = blockIdx.x * TILE, length = tile_length(entries);
    Index column[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) column[i] = held(i) < length ? columns[base + held(i)] : 0;
    if (threadIdx.x < DIGITS) counts[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ITEMS; ++i)
        if (held(i) < length) atomicAdd(&counts[digit(column[i], shift)], 1u);
    __syncthreads();
    if (threadIdx.x < DIGITS) table[threadIdx.x * gridDim.x + blockIdx.x] = counts[threadIdx.x];
}

// The lanes of this warp that hold the same digit.
__device__ inline u32 peers_of(u32 own) {
    u32 peers = ALL_LANES;
#pragma unroll
    for (int bit = 0; bit < BITS; ++bit) {
        const bool set = own >> bit & 1;
        const u32 voters = __ballot_sync(ALL_LANES, set);
        peers &= set ? voters : ~voters;
    }
    return peers;
}

// The sum of `own` over the threads before this one.
__device__ inline u32 sum_before(u32 own) {
    __shared__ u32 of_warp[WARPS];
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    u32 sum = own;
#pragma unroll
    for (u32 step = 1; step < 32; step *= 2) {
        const u32 below = __shfl_up_sync(ALL_LANES, sum, step);
        if (lane >= step) sum += below;
    }
    if (lane == 31) of_warp[warp] = sum;
    __syncthreads();
    for (u32 earlier = 0; earlier < warp; ++earlier) sum += of_warp[earlier];
    return sum - own;
}

// Through shared memory in sorted order, so that neighbouring threads write to neighbouring places.
template <class T>
__device__ inline void carry(const T* __restrict__ source, T* __restrict__ target, void* shared, u32 length,
                             const u32 (&rank)[ITEMS], const u32 (&place)[ITEMS]) {
    T* sorted = static_cast<T*>(shared);
    T item[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) item[i] = source[min(held(i), length - 1)];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) sorted[rank[i]] = item[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ITEMS; ++i)
        if (const u32 at = i * THREADS + threadIdx.x; at < length) target[place[i]] = sorted[at];
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
scatter(const Index* __restrict__ columns, const Index* __restrict__ rows, const Value* __restrict__ values,
        u32 entries, int shift, const u32* __restrict__ starts,
        Index* __restrict__ new_columns, Index* __restrict__ new_rows, Value* __restrict__ new_values) {
    __shared__ union { Index columns[TILE]; Value values[TILE]; } sorted;
    __shared__ unsigned short seen[WARPS][DIGITS];
    __shared__ u32 offsets[DIGITS];  // from a rank in the tile to a place in the whole
    const u32 base = blockIdx.x * TILE, length = tile_length(entries);
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;

    Index column[ITEMS];  // what lies past the end has the last digit, and so ranks last
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) column[i] = held(i) < length ? columns[base + held(i)] : ~Index(0);
    const u32 start = threadIdx.x < DIGITS ? starts[threadIdx.x * gridDim.x + blockIdx.x] : 0;
    for (u32 d = lane; d < DIGITS; d += 32) seen[warp][d] = 0;
    __syncwarp();

    u32 rank[ITEMS];  // first among the warp's entries of the same digit, then in the tile
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
        const u32 d = digit(column[i], shift), peers = peers_of(d);
        rank[i] = seen[warp][d] + __popc(peers & ((1u << lane) - 1));
        __syncwarp();
        if (peers >> lane == 1) seen[warp][d] = rank[i] + 1;
        __syncwarp();
    }
    __syncthreads();

    u32 total = 0;
    if (threadIdx.x < DIGITS)
        for (int w = 0; w < WARPS; ++w) total += seen[w][threadIdx.x];
    u32 before = sum_before(total);
    if (threadIdx.x < DIGITS) {
        offsets[threadIdx.x] = start - before;
        for (int w = 0; w < WARPS; ++w) {
            const u32 own = seen[w][threadIdx.x];
            seen[w][threadIdx.x] = before;
            before += own;
        }
    }
    __syncthreads();

#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
        rank[i] += seen[warp][digit(column[i], shift)];
        sorted.columns[rank[i]] = column[i];
    }
    __syncthreads();
    u32 place[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
        const u32 at = i * THREADS + threadIdx.x;
        const Index next = sorted.columns[at];
        place[i] = offsets[digit(next, shift)] + at;
        if (at < length) new_columns[place[i]] = next;
    }
    carry(rows + base, new_rows, &sorted, length, rank, place);
    carry(values + base, new_values, &sorted, length, rank, place);
}

// indptr[column] is the number of sorted entries that lie before the column.
extern "C" __global__ void __launch_bounds__(THREADS)
compress(const Index* __restrict__ columns, u32 entries, u64 width, Index* __restrict__ indptr) {
    const u64 column = u64(blockIdx.x) * THREADS + threadIdx.x;
    if (column > width) return;
    u32 low = 0, high = entries;
    while (low < high) {
        const u32 middle = low + (high - low) / 2;
        if (columns[middle] < column) low = middle + 1;
        else high = middle;
    }
    indptr[column] = low;
}
