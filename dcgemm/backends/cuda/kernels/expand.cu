// Turns samples into numbers. It reads them from the host's pinned memory, so they cross as they are stored.

#include "number.cuh"
#include "sample.cuh"

// The samples are dense. Threads follow their order, since scattered writes cost less than the link does.
extern "C" __global__ void expand(const Sample* samples, char* target, Box box, bool conjugate, i64 count) {
    const i64 i = thread_number();
    if (i >= count) return;
    const Sample sample = samples[i];
    *(Number*)(target + box.offset(i)) = conjugated({REAL(sample.part(0)), REAL(sample.part(1))}, conjugate);
}
