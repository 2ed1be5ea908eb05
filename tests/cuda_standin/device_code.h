// Included before the .cu files, so that g++ can build them unchanged.
#pragma once
#include <math.h>

#include <cstddef>
#include <cstring>
#include <tuple>

#include "standin.h"

#define __global__
#define __device__
#define __shared__ static  // blocks run one after another
#define threadIdx standin::thread_index()
#define blockIdx standin::block_index()
#define gridDim standin::grid_size()
#define __syncthreads() standin::barrier(__LINE__)

inline float __shfl_xor_sync(unsigned, float value, int lanes) {
    return standin::shuffle_xor(value, lanes);
}

#define UNCHECKED __attribute__((no_sanitize("thread"), noinline))

// A launch's arguments come packed, each at its natural alignment.
template <class T>
UNCHECKED T next_argument(const char *packed, size_t &offset) {
    offset = (offset + alignof(T) - 1) / alignof(T) * alignof(T) + sizeof(T);
    return packed ? *reinterpret_cast<const T *>(packed + offset - sizeof(T)) : T{};
}

// Runs the kernel unless `packed` is null, and returns the size of its arguments.
template <class... Parameters>
size_t call_kernel(void (*kernel)(Parameters...), const char *packed) {
    size_t offset = 0;
    std::tuple<Parameters...> arguments{next_argument<Parameters>(packed, offset)...};
    if (packed) std::apply(kernel, arguments);
    return offset;
}

#define EXPORT_KERNEL(name) \
    extern "C" size_t standin_call_##name(const char *packed) { return call_kernel(name, packed); }

// The __shared__ arrays are this library's only zero-initialised data.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];
extern "C" UNCHECKED standin::Range standin_shared_memory() { return {__bss_start, _end}; }
