// 3M around three real products: the planes that go into them, and the sum that comes of them.

#include "number.cuh"

// The planes are dense: real parts, imaginary parts, and their sums.
extern "C" __global__ void separate(const char* values, Box box, REAL* planes, i64 count) {
    const i64 i = thread_number();
    if (i >= count) return;
    const Number z = *(const Number*)(values + box.offset(i));
    planes[i] = z.part[0];
    planes[count + i] = z.part[1];
    planes[2 * count + i] = z.part[0] + z.part[1];
}

extern "C" __global__ void join(const REAL* products, const Number* total, Number* sum, i64 count) {
    const i64 i = thread_number();
    if (i >= count) return;
    const REAL real = products[i], imaginary = products[count + i], both = products[2 * count + i];
    const Number old = total ? total[i] : Number{};
    sum[i] = {old.part[0] + (real - imaginary), old.part[1] + (both - real - imaginary)};
}
