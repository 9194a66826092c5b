// A real or complex number, of PARTS parts of type REAL. `compiler.number` defines those.

using u32 = unsigned;
using i64 = long long;

struct alignas(PARTS * sizeof(REAL)) Number {
    REAL part[PARTS];
};

__device__ inline Number conjugated(Number z, bool conjugate) {
    if (PARTS == 2 && conjugate) z.part[PARTS - 1] = -z.part[PARTS - 1];
    return z;
}

__device__ inline void add_product(Number& sum, const Number& a, const Number& b) {
    for (int i = 0; i < PARTS; i++) sum.part[i] += a.part[0] * b.part[i];
    if constexpr (PARTS == 2) {
        sum.part[0] -= a.part[PARTS - 1] * b.part[PARTS - 1];
        sum.part[PARTS - 1] += a.part[PARTS - 1] * b.part[0];
    }
}

__device__ inline i64 thread_number() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

#ifdef RANK
struct Box {
    i64 lengths[RANK], strides[RANK];

    // In bytes, of the element that has this place in C order.
    __device__ i64 offset(i64 place) const {
        i64 bytes = 0;
#pragma unroll
        for (int axis = RANK - 1; axis >= 0; place /= lengths[axis--])
            bytes += place % lengths[axis] * strides[axis];
        return bytes;
    }
};
#endif
