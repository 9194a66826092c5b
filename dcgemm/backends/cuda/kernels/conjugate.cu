#include "number.cuh"

extern "C" __global__ void conjugate(const Number* values, Number* target, i64 count) {
    const i64 i = thread_number();
    if (i < count) target[i] = conjugated(values[i], true);
}
