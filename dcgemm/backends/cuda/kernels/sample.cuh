// A sample as it is stored: PARTS numbers of type FIELD or, if NIBBLES, one byte.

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

    __device__ int part(int i) const {
        const int bits = i == REAL_IS_HIGH ? code & 15 : code >> 4;
        return (bits ^ (8 - OFFSET)) - 8;
    }
};
#else
struct alignas(PARTS * sizeof(FIELD)) Sample {
    FIELD fields[PARTS];

    __device__ FIELD part(int i) const { return fields[i]; }
};
#endif
