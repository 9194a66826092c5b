// Turns samples into numbers. It reads them from the host's pinned memory, so they cross as they are stored.
//
// A sample is a pair of FIELD or, if NIBBLES, one byte.

#include "number.cuh"

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;

struct float16 {
    unsigned short bits;

    __device__ operator float() const {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
};

#if NIBBLES
struct Sample {
    unsigned char code;

    __device__ REAL part(int i) const {
        const int bits = i == REAL_IS_HIGH ? code & 15 : code >> 4;
        return (bits ^ (8 - OFFSET)) - 8;
    }
};
#else
struct alignas(2 * sizeof(FIELD)) Sample {
    FIELD fields[2];

    __device__ REAL part(int i) const { return fields[i]; }
};
#endif

// The samples are dense. Threads follow their order, since scattered writes cost less than the link does.
extern "C" __global__ void expand(const Sample* samples, char* target, Box box, bool conjugate, i64 count) {
    const i64 i = thread_number();
    if (i >= count) return;
    const Sample sample = samples[i];
    *(Number*)(target + box.offset(i)) = conjugated({sample.part(0), sample.part(1)}, conjugate);
}
